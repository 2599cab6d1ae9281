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
EventDigest = Annotated[str, Meta(pattern=r"^([0-9a-fA-F]{32}){2,3}\Z")]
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
    "TDRelaunchAdvised",
    "TDRelaunchAdvisedConfigurationNeeded",
]


class PolicyError(TollhouseError):
    """A policy or CA file cannot be used. The message names the file and the field."""


class _Table(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    pass


class TdxPin(_Table, frozen=True, kw_only=True):
    """MRTD covers only the firmware, so it needs RTMR1 and RTMR2, or a pinned boot."""

    mrtd: Hex48
    rtmr0: Hex48 | None = None
    rtmr1: Hex48 | None = None
    rtmr2: Hex48 | None = None
    rtmr3: Hex48 | None = None


class SnpPin(_Table, frozen=True, kw_only=True):
    measurement: Hex48
    host_data: Hex32
    vmpl: Annotated[int, Meta(ge=0, le=3)] = 0
    # Nothing in a report says whether its measurement includes the kernel, as in a direct boot.
    covers_image: bool = False


class AzurePin(_Table, frozen=True, kw_only=True):
    """The paravisor, by its MRTD or its SEV-SNP measurement, and the PCRs of the boot."""

    mrtd: Hex48 | None = None
    measurement: Hex48 | None = None
    pcr2: Hex32 | None = None
    pcr4: Hex32 | None = None
    pcr8: Hex32 | None = None
    pcr9: Hex32 | None = None
    pcr11: Hex32 | None = None
    pcr12: Hex32 | None = None
    pcr13: Hex32 | None = None
    pcr14: Hex32 | None = None

    def __post_init__(self) -> None:
        if (self.mrtd is None) == (self.measurement is None):
            raise ValueError("give either `mrtd` or `measurement`")


class BootPin(_Table, frozen=True, kw_only=True):
    """The digests of one VM image's events in a boot log, all by SHA-256 or all by SHA-384."""

    programs: Annotated[tuple[EventDigest, ...], Meta(min_length=1)]
    # Never empty: only these show that the image's stub measures where we look for its inputs.
    sections: Annotated[tuple[EventDigest, ...], Meta(min_length=1)]
    kernel_inputs: tuple[EventDigest, ...] = ()
    drivers: tuple[EventDigest, ...] = ()

    def __post_init__(self) -> None:
        digests = (*self.programs, *self.sections, *self.kernel_inputs, *self.drivers)
        if len(set(map(len, digests))) > 1:
            raise ValueError("give SHA-256 and SHA-384 digests each a table of their own")


class Policy(_Table, frozen=True, kw_only=True):
    """A list that is None is not pinned. An empty one accepts nothing."""

    publisher: Hex32 | None = None  # an Ed25519 key, whose signed release supplies the pins
    ca: tuple[Hex32, ...] | None = None  # SHA-256 of each certificate's DER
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
    azure: tuple[AzurePin, ...] = ()
    boot: tuple[BootPin, ...] = ()

    @property
    def pins_hardware(self) -> bool:
        return bool(self.tdx or self.snp or self.azure)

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
            return msgspec.convert(document, cls)._complete()
        except RecursionError as error:
            raise PolicyError(f"{path}: nested too deeply") from error
        except ValueError as error:
            raise PolicyError(f"{path}: {_plain(error)}") from error

    def validated(self) -> Self:
        """For a policy made in code, where a stray None in a pin would pin nothing."""
        try:
            return msgspec.convert(msgspec.to_builtins(self), type(self))._complete()
        except (ValueError, TypeError) as error:
            raise PolicyError(f"the policy: {_plain(error)}") from error

    def _complete(self) -> Self:
        for number, pin in enumerate(() if self.boot or self.publisher else self.tdx):
            if missing := [name for name in ("rtmr1", "rtmr2") if getattr(pin, name) is None]:
                raise ValueError(
                    f"`tdx[{number}]` is missing required field `{missing[0]}`, which only a "
                    "policy with [[boot]] can do without"
                )
        return self

    def to_toml(self) -> str:
        fields: dict[str, Any] = {"version": VERSION, **msgspec.to_builtins(self)}
        kinds = ("tdx", "snp", "azure", "boot")
        tables = [(f"[[{kind}]]", pin) for kind in kinds for pin in fields.pop(kind, ())]
        if minimum := fields.pop("snp_minimum_tcb", None):
            tables.append(("[snp_minimum_tcb]", minimum))
        return _assignments(fields) + "".join(f"\n{h}\n{_assignments(t)}" for h, t in tables)


def _plain(error: Exception) -> str:
    return str(error).replace("`$.", "`")


def _assignments(fields: dict[str, Any]) -> str:
    # JSON's strings, numbers and arrays are TOML too, but TOML also wants DEL escaped.
    lines = (f"{key} = {msgspec.json.encode(value).decode()}\n" for key, value in fields.items())
    return "".join(lines).replace("\x7f", "\\u007f")
