"""A load: the request to run one app, from the config file or the management API."""

import re
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple, TypeVar
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from tollhouse.manifest.document import read_document
from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.model import Configure
from tollhouse.manifest.oci import split_reference
from tollhouse.proxy.config.settings import Count, Seconds, Section, Text
from tollhouse.proxy.config.variables import MAX_NAMES, FromFile, about, value_problem

# A name becomes a folder, a container name and a path segment, so it is safe as all three.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_HOST_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
# An all-digit last label would be an IP address, and those belong to the management API.
_HOSTNAME = re.compile(rf"(?=.{{1,253}}$)({_HOST_LABEL}\.)*(?![0-9]+$){_HOST_LABEL}")
_APP_ID = re.compile(r"[0-9a-f]{32}")
_REQUEST_TARGET = re.compile(r"/[!-~]*")
_CONFIG_ONLY = ("layout", "upstream")
_WASM_ONLY = ("max_fuel", "max_seconds", "max_concurrency")
_IMAGE_ONLY = ("port", "config_api", "health_check", "command", "volumes", "registry_auth")

S = TypeVar("S", bound=Section)


class LoadError(Exception):
    """An app cannot be loaded. The message names the cause, and never holds a credential."""


class ConfigApi(Section, frozen=True):
    path: Text
    method: Text = "POST"
    optional: bool = False


class Probe(NamedTuple):
    port: int
    path: str | None = None  # None: it is enough that the port accepts a connection


class HealthCheck(Section, frozen=True):
    http: Text | None = None
    tcp: Text | None = None
    interval_seconds: Seconds = 5
    timeout_seconds: Seconds = 3
    retries: Count = 3
    readiness_timeout_seconds: Seconds | None = None

    def probe(self, app_port: int) -> Probe:
        """What to ask. It has no host, so a check can only ever reach the app's own container."""
        if self.http and self.tcp:
            raise LoadError("`health_check` takes `http` or `tcp`, not both")
        if not (self.http or self.tcp):
            return Probe(app_port)
        if self.http:
            field, url, example = "http", self.http, "http://localhost:8000/healthz"
        else:
            field, url, example = "tcp", f"http://{self.tcp}", "localhost:8000"
        endpoint = _http_endpoint(url)
        if endpoint is None or endpoint.host not in ("localhost", "127.0.0.1"):
            raise LoadError(
                f'`health_check.{field}` must name the app\'s own container, as "{example}" does'
            )
        return Probe(endpoint.port, endpoint.target if self.http else None)


class Resources(Section, frozen=True):
    vcpus: Annotated[float, Meta(ge=0.01, le=4096)] | None = None
    memory_mb: Annotated[int, Meta(ge=6, le=2**30)] | None = None  # the engine's minimum is 6


class RegistryAuth(Section, frozen=True):
    username: Text
    password: Text

    def __repr__(self) -> str:
        return "RegistryAuth(…)"


class Volume(NamedTuple):
    source: PurePosixPath
    destination: str
    read_only: bool


class Load(Section, frozen=True, omit_defaults=True):
    name: str
    image: str = ""
    port: int = 0
    hostname: str | None = None
    internal: bool = False
    app_id: str | None = None
    owners: tuple[Text, ...] = ()
    config_api: ConfigApi | None = None
    health_check: HealthCheck | None = None
    command: tuple[str, ...] = ()
    env: dict[str, str | FromFile] = msgspec.field(default_factory=dict)
    volumes: tuple[str, ...] = ()
    resources: Resources = Resources()
    egress: bool = True
    init: bool = True
    sealed_billing: Literal["strict", "compat"] = "strict"
    registry_auth: RegistryAuth | None = None
    layout: Text | None = None
    upstream: Text | None = None
    # In place of `image` and `port`: a component's path or, in a request, its bytes in base64.
    wasm: Text | None = None
    max_fuel: Count | None = None
    max_seconds: Annotated[float, Meta(ge=0.001, le=86400)] | None = None
    max_concurrency: Annotated[int, Meta(ge=1, le=256)] | None = None

    def __repr__(self) -> str:
        return f"Load({self.name!r}, …)"

    @property
    def routed_hostname(self) -> str | None:
        return None if self.internal else self.hostname

    @property
    def app_id_hex(self) -> str | None:
        return None if self.app_id is None else self.app_id.replace("-", "").lower()

    def configure(self) -> Configure | None:
        return read_document({"config_api": msgspec.to_builtins(self.config_api)}).configure

    def probe(self) -> Probe:
        return (self.health_check or HealthCheck()).probe(self.port)

    def parsed_volumes(self) -> list[Volume]:
        return [_volume(text) for text in self.volumes]

    def upstream_address(self) -> tuple[str, int]:
        endpoint = _http_endpoint(self.upstream or "")
        if endpoint is None or endpoint.target != "/":
            raise LoadError('`upstream` must look like "http://127.0.0.1:9001"')
        return endpoint.host, endpoint.port

    def check(self) -> None:
        """Raises LoadError for whatever is wrong that can be seen without the image."""
        if not (self.image or self.wasm):
            raise LoadError("`image` is required, or `wasm`")
        self._check_fields_apply()
        try:
            if self.image:
                split_reference(self.image)
            self.configure()
        except ManifestError as error:
            raise LoadError(str(error)) from error
        if not (self.wasm or 1 <= self.port <= 65535):
            raise LoadError("`port` is required, and must be from 1 to 65535")
        if self.app_id_hex is not None and not _APP_ID.fullmatch(self.app_id_hex):
            raise LoadError("`app_id` must be a UUID")
        if bool(self.layout) != bool(self.upstream):
            raise LoadError("`layout` and `upstream` go together: set both, or neither")
        if self.upstream:
            self.upstream_address()
        self.probe()
        self.parsed_volumes()

    def _check_fields_apply(self) -> None:
        kind = "a Wasm app" if self.wasm else "an image"
        for name in (*_IMAGE_ONLY, *_CONFIG_ONLY) if self.wasm else _WASM_ONLY:
            if getattr(self, name):
                raise LoadError(f"`{name}` does not apply to {kind}")
        if self.wasm and self.resources.vcpus:
            raise LoadError(f"`resources.vcpus` does not apply to {kind}; use `max_concurrency`")


def load_from_config(entry: object, folder: Path) -> Load:
    """An [[apps]] table. An unknown key is an error, and paths are relative to `folder`."""
    try:
        load = _load(entry)
        load.check()
    except LoadError as error:
        name = entry.get("name") if isinstance(entry, dict) else None
        where = f"app {quoted(name)}" if isinstance(name, str) else "[[apps]]"
        raise LoadError(f"{where}: {error}") from error
    files = {
        n: FromFile(str(folder / v.file)) for n, v in load.env.items() if isinstance(v, FromFile)
    }
    load = replace(load, env=load.env | files)
    if load.wasm:
        return replace(load, wasm=str(folder / load.wasm))
    return replace(load, layout=str(folder / load.layout)) if load.layout else load


def load_from_request(document: object) -> Load:
    """The body of a load request. Only its form is judged here; `Load.check` does the rest."""
    if not isinstance(document, dict):
        raise LoadError("a load request is a JSON object")
    for key, value in document.items():
        if value and key in _CONFIG_ONLY:
            raise LoadError(f"`{key}` can be set only in the config file")
        if value and key in ("permissions", "docs") and document.get("wasm"):
            raise LoadError(f"`{key}` is not measured: annotate the component itself")
        # Ignoring such a list would open the app to everyone whom it was meant to keep out.
        if value and key.endswith("callers"):
            raise LoadError(f"{quoted(key)} cannot be enforced: mutual RA-TLS is not supported")
    fields = _stated(document, Load)
    for key, section in (
        ("config_api", ConfigApi),
        ("health_check", HealthCheck),
        ("resources", Resources),
        ("registry_auth", RegistryAuth),
    ):
        if isinstance(fields.get(key), dict):
            fields[key] = _stated(fields[key], section)
    load = _load(fields)
    for name, value in load.env.items():
        if isinstance(value, FromFile):  # or a token could have any file of ours sent to its app
            raise LoadError(f"{about(name)} can come from a file only in the config file")
    return load


def _stated(document: dict[str, Any], section: type[S]) -> dict[str, Any]:
    """Leaves out unknown fields, and the null, "" and 0 that Go clients send for unset ones."""
    return {
        key: value
        for key, value in document.items()
        if key in section.__struct_fields__
        # These default to true, so a 0 or "" there must be refused and not read as unset.
        and (value is not None if key in ("egress", "init") else value not in (None, "", 0))
    }


def _load(fields: object) -> Load:
    if isinstance(fields, dict):
        _check_env(fields.get("env", {}))
    try:
        load = msgspec.convert(fields, Load)
    except msgspec.ValidationError as error:
        raise LoadError(str(error).replace("`$.", "`")) from error
    if not _NAME.fullmatch(load.name):
        raise LoadError(
            "`name` must be 1 to 100 letters, digits, dots, hyphens or underscores, "
            "and start with a letter or digit"
        )
    if load.wasm and load.hostname is None:
        load = replace(load, hostname=load.name.lower())
    if load.hostname is not None and not _HOSTNAME.fullmatch(load.hostname):
        raise LoadError(
            "`hostname` must be a lower-case DNS name with no wildcard or port, "
            f"not {quoted(load.hostname)}"
        )
    return load


def _check_env(env: object) -> None:
    if not isinstance(env, dict) or len(env) > MAX_NAMES:
        raise LoadError(f"`env` must map up to {MAX_NAMES} names to their values")
    for name, value in env.items():
        if not (isinstance(value, dict) and set(value) == {"file"}) and (
            problem := value_problem(value)
        ):
            raise LoadError(f"{about(name)} {problem}")


def _volume(text: str) -> Volume:
    match text.split(":"):
        case [source, destination] | [source, destination, "ro" | "rw"] if (
            source and destination.startswith("/") and "\0" not in text
        ):
            if ".." in PurePosixPath(source).parts:
                raise LoadError(f"`volumes`: {quoted(text)} leaves the app's own directory")
            return Volume(PurePosixPath(source), destination, text.endswith(":ro"))
    raise LoadError(f'`volumes`: {quoted(text)} must look like "data:/data" or "data:/data:ro"')


class _Endpoint(NamedTuple):
    host: str
    port: int
    target: str


def _http_endpoint(url: str) -> _Endpoint | None:
    try:
        parts = urlsplit(url)
        port = parts.port or 80
    except ValueError:
        return None
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    if parts.scheme != "http" or not parts.hostname or "@" in parts.netloc:
        return None
    return _Endpoint(parts.hostname, port, target) if _REQUEST_TARGET.fullmatch(target) else None
