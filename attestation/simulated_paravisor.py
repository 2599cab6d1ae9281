"""Evidence of Azure's shape, in which only the hardware is simulated: the TPM is the machine's."""

import tempfile
from pathlib import Path

import msgspec
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from tollhouse.attestation import hcl
from tollhouse.attestation.encoding import b64u, sha256
from tollhouse.attestation.errors import ProviderError
from tollhouse.attestation.hcl import AzureEvidence, HclReport
from tollhouse.attestation.simulator import Simulator
from tollhouse.attestation.tpm import Tpm

# A restricted key signs only what the TPM itself has made.
_ATTRIBUTES = "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|sign"


class SimulatedParavisor:
    tee = "azure-tdx"
    simulated = True

    def __init__(self, tpm: Tpm, hardware: Simulator) -> None:
        self._tpm = tpm
        self._hardware = hardware
        self._folder = tempfile.TemporaryDirectory()
        self._key = Path(self._folder.name, "key")
        claims = claims_for(create_attestation_key(tpm, self._key))
        self._report = HclReport.read(hcl_report(hcl.TDX, b"", claims))
        self._td_quote = hardware.quote(sha256(claims) + bytes(32))

    def quote(self, report_data: bytes) -> bytes:
        quote = self._tpm.quote(str(self._key), hcl.nonce_for(report_data))
        _unload_keys(self._tpm)
        return AzureEvidence(self._report, self._td_quote, quote).encode()

    def collateral(self) -> bytes:
        return self._hardware.collateral()


def create_attestation_key(tpm: Tpm, saved: Path) -> rsa.RSAPublicKey:
    public = saved.with_suffix(".pem")
    tpm.run(
        "createprimary",
        "--hierarchy=e",
        "--key-algorithm=rsa2048:rsassa-sha256:null",
        f"--attributes={_ATTRIBUTES}",
        f"--key-context={saved}",
        "--format=pem",
        f"--output={public}",
    )
    _unload_keys(tpm)
    if not isinstance(key := load_pem_public_key(public.read_bytes()), rsa.RSAPublicKey):
        raise ProviderError("the TPM made no RSA key")
    return key


def claims_for(key: rsa.RSAPublicKey) -> bytes:
    numbers = key.public_numbers()
    modulus, exponent = b64u(numbers.n.to_bytes(key.key_size // 8)), b64u(numbers.e.to_bytes(3))
    described = {"kid": hcl.KEY_ID, "kty": "RSA", "e": exponent, "n": modulus}
    return msgspec.json.encode({"keys": [described]})


def hcl_report(kind: int, hardware_report: bytes, claims: bytes) -> bytes:
    start = hcl.MAGIC.ljust(hcl.HARDWARE_START, b"\0") + hardware_report
    size = hcl.RUNTIME_HEAD.size + len(claims)
    head = hcl.RUNTIME_HEAD.pack(size, 1, kind, hcl.SHA256, len(claims))
    return start.ljust(hcl.RUNTIME_START, b"\0") + head + claims


def _unload_keys(tpm: Tpm) -> None:
    """A TPM holds three, and with no resource manager before it, each command leaves one."""
    tpm.run("flushcontext", "--transient-object")
