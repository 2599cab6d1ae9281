"""Reads the file that `tollhouse serve --config` names."""

import math
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field
from msgspec.structs import replace

from tollhouse.proxy.config.loads import Load, LoadError, load_from_config
from tollhouse.proxy.config.settings import (
    Attestation,
    Auth,
    Containers,
    Cors,
    Fees,
    Limits,
    Log,
    Section,
    Text,
    Tls,
)
from tollhouse.tokens.urls import url_problem

_USUAL_WORKERS = 4
_OF_EACH_WORKER = ("connections", "buffered_bytes", "wasm_concurrency", "cached_tokens")


class ConfigError(Exception):
    """The manager cannot start as configured. The message names the file and the field."""


def default_workers() -> int:
    return min(_USUAL_WORKERS, os.cpu_count() or 1)


class Config(Section, frozen=True):
    auth: Auth
    listen: Text = "127.0.0.1:8443"
    state_dir: Text = "state"
    tee: Annotated[str, Meta(pattern=r"^(auto|tdx|sev-snp|azure|simulated)\Z")] = "auto"
    workers: Annotated[int, Meta(ge=1, le=256)] = field(default_factory=default_workers)
    attestation: Attestation = Attestation()
    tls: Tls = Tls()
    fees: Fees = Fees()
    cors: Cors = Cors()
    log: Log = Log()
    containers: Containers = Containers()
    limits: Limits = Limits()
    apps: tuple[Load, ...] = ()

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.listen.rpartition(":")
        return host.strip("[]"), int(port)

    @property
    def development(self) -> bool:
        """Whether every leaf must carry the `dev` profile."""
        return self.tee == "simulated" or any(app.layout or app.upstream for app in self.apps)


def read_config(path: Path) -> Config:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return _checked(document, path.resolve().parent)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: the file is not UTF-8; save it as UTF-8") from error
    except RecursionError as error:
        raise ConfigError(f"{path}: nested too deeply") from error
    except (tomllib.TOMLDecodeError, msgspec.ValidationError, LoadError, ConfigError) as error:
        raise ConfigError(f"{path}: {str(error).replace('`$.', '`')}") from error


def _checked(document: dict[str, Any], folder: Path) -> Config:
    entries = document.pop("apps", [])
    if not isinstance(entries, list):
        raise ConfigError("`apps` must be a list of tables, each headed [[apps]]")
    config = msgspec.convert(document, Config)
    tls = config.tls
    if bool(tls.ca_cert) != bool(tls.ca_key):
        raise ConfigError("[tls] needs both `ca_cert` and `ca_key`, or neither")
    if tls.ca_cert and tls.ca_key:
        tls = replace(tls, ca_cert=str(folder / tls.ca_cert), ca_key=str(folder / tls.ca_key))
    collateral = tuple(p if "://" in p else str(folder / p) for p in config.attestation.collateral)
    boot_log = config.attestation.boot_log and str(folder / config.attestation.boot_log)
    if config.attestation.simulated_vtpm and config.tee != "simulated":
        raise ConfigError('`attestation.simulated_vtpm` needs tee = "simulated"')
    config = replace(
        config,
        attestation=replace(config.attestation, collateral=collateral, boot_log=boot_log),
        limits=_for_each_worker(config, stated=document.get("limits", {})),
        tls=tls,
        state_dir=str(folder / config.state_dir),
        apps=tuple(load_from_config(entry, folder) for entry in entries),
    )
    _check_listen(config.listen)
    _check_distinct(config.apps)
    for name in ("issuer", "wallet_provider"):
        url = getattr(config.auth, name)
        if url and (problem := url_problem(url, development=config.development)):
            raise ConfigError(f"`auth.{name}` {problem}")
    for origin in config.cors.origins:
        if not re.fullmatch(r"\*|[a-z-]+://([a-z0-9.-]+|\[[0-9a-f:]+\])(:[0-9]+)?", origin):
            raise ConfigError(f'`cors.origins`: "{origin}" must look like "https://app.example"')
    return config


def _for_each_worker(config: Config, stated: dict[str, object]) -> Limits:
    """Past four workers, each one's defaults shrink, so that their sum does not grow."""
    limits, part = config.limits, min(1, _USUAL_WORKERS / config.workers)
    shrunk = {
        name: math.ceil(getattr(limits, name) * part)
        for name in _OF_EACH_WORKER
        if name not in stated
    }
    if "buffered_bytes" in shrunk:  # one call must still fit
        largest = limits.mcp_body_bytes + limits.mcp_result_bytes + limits.wasm_body_bytes
        shrunk["buffered_bytes"] = max(shrunk["buffered_bytes"], 4 * largest)
    return replace(limits, **shrunk)


def _check_listen(listen: str) -> None:
    host, _, port = listen.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) <= 65535):
        raise ConfigError(f'`listen` must look like "127.0.0.1:8443", not "{listen}"')


def _check_distinct(apps: tuple[Load, ...]) -> None:
    for name in ("name", "hostname"):
        seen = set()
        for value in filter(None, (getattr(app, name) for app in apps)):
            if value in seen:
                raise ConfigError(f'two apps have the `{name}` "{value}"')
            seen.add(value)
