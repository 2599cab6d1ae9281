"""What a caller accepts: pinned measurements and images, as an object and as a TOML file."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from tollhouse.attestation.errors import TollhouseError
from tollhouse.attestation.files import read_text

VERSION = 1

Hex32 = Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{64}\Z")]
Hex48 = Annotated[str, Meta(pattern=r"^[0-9a-fA-F]{96}\Z")]
Machine = Annotated[str, Meta(pattern=r"^([0-9a-fA-F]{2}){8,64}\Z")]
Digest = Annotated[str, Meta(pattern=r"^sha256:[0-9a-fA-F]{64}\Z")]
TcbComponent = Literal["fmc", "bootloader", "tee", "snp", "microcode"]
TcbStatus = Literal[
    "UpToDate",
    "SWHardeningNeeded",
    "ConfigurationNeeded",
    "ConfigurationAndSWHardeningNeeded",
    "OutOfDate",
    "OutOfDateConfigurationNeeded",
]


class PolicyError(TollhouseError):
    """A policy or CA file cannot be used. The message names the file and the field."""


class _Table(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    pass


class TdxPin(_Table, frozen=True, kw_only=True):
    """MRTD covers only the firmware, so the kernel's and command line's registers are needed."""

    mrtd: Hex48
    rtmr0: Hex48 | None = None
    rtmr1: Hex48
    rtmr2: Hex48
    rtmr3: Hex48 | None = None


class SnpPin(_Table, frozen=True, kw_only=True):
    measurement: Hex48
    host_data: Hex32
    vmpl: Annotated[int, Meta(ge=0, le=3)] = 0


class Policy(_Table, frozen=True, kw_only=True):
    """A list that is None is not pinned. An empty one accepts nothing."""

    profiles: tuple[Literal["production", "dev"], ...] = ("production",)
    image_digests: tuple[Digest, ...] | None = None
    price_lists: tuple[Hex32, ...] | None = None
    command: tuple[str, ...] = ()
    volumes: tuple[str, ...] = ()
    machines: tuple[Machine, ...] | None = None
    tdx_statuses: tuple[TcbStatus, ...] = ("UpToDate",)
    snp_minimum_tcb: dict[TcbComponent, Annotated[int, Meta(ge=0, le=255)]] = {}
    snp_crl_required: bool = True
    tdx: tuple[TdxPin, ...] = ()
    snp: tuple[SnpPin, ...] = ()

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            document = tomllib.loads(read_text(Path(path), PolicyError))
            if "version" not in document:  # as in an empty file, which would pin nothing
                raise PolicyError(f"{path}: a policy starts with `version = {VERSION}`")
            if (version := document.pop("version")) != VERSION:
                raise PolicyError(
                    f"{path}: its version is {version!r}; this program reads {VERSION}"
                )
            return msgspec.convert(document, cls)
        except RecursionError as error:
            raise PolicyError(f"{path}: nested too deeply") from error
        except ValueError as error:
            raise PolicyError(f"{path}: {_plain(error)}") from error

    def validated(self) -> Self:
        """For a policy made in code, where a stray None in a pin would pin nothing."""
        try:
            return msgspec.convert(msgspec.to_builtins(self), type(self))
        except (msgspec.ValidationError, TypeError) as error:
            raise PolicyError(f"the policy: {_plain(error)}") from error

    def to_toml(self) -> str:
        fields: dict[str, Any] = {"version": VERSION, **msgspec.to_builtins(self)}
        tables = [(f"[[{tee}]]", pin) for tee in ("tdx", "snp") for pin in fields.pop(tee, ())]
        if minimum := fields.pop("snp_minimum_tcb", None):
            tables.append(("[snp_minimum_tcb]", minimum))
        return _assignments(fields) + "".join(f"\n{h}\n{_assignments(t)}" for h, t in tables)


def _plain(error: Exception) -> str:
    return str(error).replace("`$.", "`")


def _assignments(fields: dict[str, Any]) -> str:
    # JSON's strings, numbers and arrays are TOML too, but TOML also wants DEL escaped.
    lines = (f"{key} = {msgspec.json.encode(value).decode()}\n" for key, value in fields.items())
    return "".join(lines).replace("\x7f", "\\u007f")
