"""What every leaf says of this manager: its CA and attestation servers, kept under `state_dir`."""

import contextlib
import uuid
from importlib.metadata import version
from pathlib import Path

import msgspec

from tollhouse.attestation.authority import Authority, AuthorityError
from tollhouse.attestation.leaf import Platform
from tollhouse.proxy.config.file import Config, ConfigError
from tollhouse.proxy.core.apps import App
from tollhouse.wire.files import write_durably

FORMAT_VERSION = 1


class _Rotation(msgspec.Struct):
    cert_pem: bytes
    key_pem: bytes
    replaced_pem: bytes  # the rotation holds for as long as the config names this certificate


class _Stored(msgspec.Struct):
    version: int
    instance_id: uuid.UUID
    attestation_servers: tuple[str, ...] = ()
    rotation: _Rotation | None = None


class Identity:
    """Making and changing it both block."""

    def __init__(self, config: Config) -> None:
        state_dir = Path(config.state_dir)
        self._path = state_dir / "platform.json"
        self._development = config.development
        self._runtime_version = f"tollhouse {version('tollhouse')}"
        self._own_files = (
            None if config.tls.ca_cert else (state_dir / "ca.crt", state_dir / "ca.key")
        )
        try:
            self._stored = self._read()
            cert, key = self._own_files or (config.tls.ca_cert, config.tls.ca_key)
            self.authority = self._open_authority(Path(str(cert)), Path(str(key)))
        except OSError as error:
            raise ConfigError(f"{error.filename}: {error.strerror}") from error

    def _read(self) -> _Stored:
        if not self._path.exists():
            return self._save(_Stored(FORMAT_VERSION, uuid.uuid4()))
        try:
            document = msgspec.json.decode(self._path.read_bytes(), type=dict)
            if document.get("version") != FORMAT_VERSION:
                raise ConfigError(f"{self._path} is in a format from a later release of Tollhouse")
            return msgspec.convert(document, _Stored)
        except ValueError as error:
            raise ConfigError(f"{self._path} is damaged ({error}); restore or remove it") from error

    def _save(self, stored: _Stored) -> _Stored:
        write_durably(self._path, msgspec.json.encode(stored))
        return stored

    def _open_authority(self, cert: Path, key: Path) -> Authority:
        if self._own_files and not cert.exists():
            self._write_own(Authority.create())
        self._configured_pem = cert.read_bytes()
        rotation = self._stored.rotation
        try:
            if rotation and rotation.replaced_pem == self._configured_pem:
                authority = Authority(rotation.cert_pem, rotation.key_pem)
                self._finish_rotation(authority)
                return authority
            return Authority(self._configured_pem, key.read_bytes())
        except AuthorityError as error:
            raise ConfigError(f"{cert} and {key}: {error}") from error

    def _write_own(self, authority: Authority) -> None:
        if self._own_files:
            cert, key = self._own_files
            write_durably(key, authority.key_pem)
            write_durably(cert, authority.cert_pem)
            cert.chmod(0o644)

    def _finish_rotation(self, authority: Authority) -> None:
        """Two files cannot change at once, so the stored rotation stands in until both have."""
        if self._own_files:
            self._write_own(authority)
            self._configured_pem = authority.cert_pem
            self._stored = self._save(msgspec.structs.replace(self._stored, rotation=None))

    def rotate(self, authority: Authority) -> None:
        rotation = _Rotation(authority.cert_pem, authority.key_pem, self._configured_pem)
        self._stored = self._save(msgspec.structs.replace(self._stored, rotation=rotation))
        self.authority = authority
        with contextlib.suppress(OSError):  # the next start does it
            self._finish_rotation(authority)

    def set_attestation_servers(self, urls: tuple[str, ...]) -> None:
        self._stored = self._save(msgspec.structs.replace(self._stored, attestation_servers=urls))

    def platform(self, apps: tuple[App, ...]) -> Platform:
        return Platform(
            self._runtime_version,
            self._stored.instance_id.bytes,
            "dev" if self._development else "production",
            self._stored.attestation_servers,
            tuple((app.name, app.workload.digest) for app in apps),
        )
