"""The files that an operator's config puts in the image."""

import hashlib
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import tomli_w
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from deploy.image.errors import BuildError
from tollhouse.proxy.config.file import Config, ConfigError, read_config

LISTEN = "0.0.0.0:443"
STATE_DIR = "/var/lib/tollhouse"
_PUBLIC = "whoever has the image can read it"
# A list of what is safe, so that a key added to loads later stays out until it has been judged.
_PUBLIC_APP_KEYS = frozenset(
    "name image port hostname internal app_id owners config_api health_check command volumes "
    "resources egress sealed_billing layout upstream wasm max_fuel max_seconds "
    "max_concurrency init".split()
)

_SUBNET_RULES = """*raw
-A PREROUTING -i eth+ -s {subnet} -j DROP
-A PREROUTING -i eth+ -d {subnet} -j DROP
COMMIT
*mangle
-A POSTROUTING -o eth+ -d {subnet} -j DROP
COMMIT
"""


class Contents(NamedTuple):
    files: dict[str, bytes]  # by their paths in the image
    sealed: bool


def contents_for(path: Path, trust: Path | None = None) -> Contents:
    try:
        config = read_config(path)
    except ConfigError as error:
        raise BuildError(str(error)) from error
    # The file's own keys, since the guest must work out its defaults, such as `workers`, itself.
    document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    document = {"listen": LISTEN, "state_dir": STATE_DIR} | document
    # A fresh disk has forgotten that a ledger ever spoke, and would serve payers with no credit.
    document.setdefault("fees", {}).setdefault("prepaid", True)
    # The log goes to a serial console, where each byte costs an exit from the VM.
    document.setdefault("log", {}).setdefault("requests", False)
    if problem := _secret_in(config, document) or _misfit_in(config, document):
        raise BuildError(f"{path}: {problem}")

    files = _take_named_files(config, document)
    # Sealing trusts the TPM, so it must be the one that callers check. Under "auto", a host could
    # give a plain TDX guest a TPM of its own.
    sealed = config.tee == "azure" or config.attestation.simulated_vtpm
    texts = {
        "tollhouse.toml": tomli_w.dumps(document),
        "image.env": f"STATE_KEY={'sealed' if sealed else 'ephemeral'}\n",
        "subnet.rules": _SUBNET_RULES.format(subnet=config.containers.subnet),
    }
    files |= {f"/etc/tollhouse/{name}": text.encode() for name, text in texts.items()}
    return Contents(files | (_authorities(trust) if trust else {}), sealed)


def _secret_in(config: Config, document: dict[str, Any]) -> str | None:
    if config.tls.ca_key:
        return f"`tls.ca_key` is a secret, and {_PUBLIC}. Leave it out: the guest makes its own CA"
    for app in document.get("apps", []):
        if private := app.keys() - _PUBLIC_APP_KEYS:
            return (
                f'app "{app["name"]}": `{min(private)}` may be a secret, and {_PUBLIC}. '
                "Load this app through the management API"
            )
    urls = {
        "auth.issuer": [config.auth.issuer],
        "auth.wallet_provider": [config.auth.wallet_provider or ""],
        "attestation.metadata_url": [config.attestation.metadata_url],
        "attestation.collateral": [url for url in config.attestation.collateral if "://" in url],
    }
    for name, values in urls.items():
        if any(re.match(r"[^/]*//[^/]*@", url) for url in values):
            return f"`{name}` holds a password, and {_PUBLIC}"
    return None


def _misfit_in(config: Config, document: dict[str, Any]) -> str | None:
    if document["state_dir"] != STATE_DIR:
        return f'`state_dir` must be left out, or be "{STATE_DIR}", where the state disk is'
    host, _, port = document["listen"].rpartition(":")
    if host != "0.0.0.0" or not int(port):
        return f'`listen` must be left out, or look like "{LISTEN}": the address comes from DHCP'
    if device := document.get("attestation", {}).keys() & {"tpm", "report_dir", "boot_log"}:
        return f"`attestation.{min(device)}` must be left out: the image uses the kernel's own"
    if not config.containers.firewall:
        return "`containers.firewall = false` would let apps reach the manager's own machine"
    for app in config.apps:
        if app.upstream:
            return f'app "{app.name}": `layout` and `upstream` need a process that the image lacks'
    return None


def _take_named_files(config: Config, document: dict[str, Any]) -> dict[str, bytes]:
    """Points `document` at copies, which are named by content so that no builder's path shows."""
    files = {}

    def take(source: str) -> str:
        content = _read(Path(source))
        name = f"/etc/tollhouse/files/{hashlib.sha256(content).hexdigest()}"
        files[name] = content
        return name

    if collateral := config.attestation.collateral:
        document["attestation"]["collateral"] = [p if "://" in p else take(p) for p in collateral]
    for app, entry in zip(config.apps, document.get("apps", []), strict=True):
        if app.wasm:
            entry["wasm"] = take(app.wasm)
    return files


def _authorities(path: Path) -> dict[str, bytes]:
    """Only the certificates, in case a key was saved beside them."""
    try:
        certificates = x509.load_pem_x509_certificates(_read(path))
    except ValueError:
        raise BuildError(f"{path}: expected CA certificates in PEM") from None
    return {
        f"/usr/local/share/ca-certificates/{number}.crt": certificate.public_bytes(Encoding.PEM)
        for number, certificate in enumerate(certificates)
    }


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BuildError(f"{path}: {error.strerror}") from error
