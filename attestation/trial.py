"""What a manager and its self-check say to each other."""

from msgspec import Struct


class Trial(Struct, frozen=True):
    report_data: bytes
    evidence: bytes
    collateral: bytes | None
    boot_log: bytes | None


class Verdict(Struct, frozen=True):
    faults: tuple[str, ...]  # why nobody could verify it
    warnings: tuple[str, ...] = ()  # why some policies would refuse it
