"""TDX and SEV-SNP evidence through the kernel's configfs-tsm (Linux 6.7 and later)."""

import errno
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tollhouse.attestation import layouts
from tollhouse.attestation.collateral import CollateralSource, relayed
from tollhouse.attestation.errors import ProviderError, TollhouseError

TEES = {"tdx_guest": "tdx", "sev_guest": "sev-snp"}
ATTEMPTS = 3
# After EBUSY the TDX driver needs a second to see the earlier quote end. An SNP host throttles a
# guest that asks too often, and a request throttled for a minute ends attestation until reboot.
PAUSE_SECONDS = 1.0

_PASSING = (errno.EBUSY, errno.EINTR, errno.EAGAIN)


class NoReports(ProviderError):
    """There is no TEE, or a paravisor hides it."""


class _TryAgain(Exception):
    pass


class TsmProvider:
    simulated = False

    def __init__(
        self,
        folder: Path,
        source: CollateralSource | None,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._folder = folder
        self._source = source
        self._sleep = sleep
        self._not_before = 0.0
        self._latest: bytes | None = None
        try:
            with self._entry() as entry:
                driver = (entry / "provider").read_text().strip()
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENXIO):
                raise NoReports(
                    f"no TDX or SEV-SNP hardware: the kernel offers no reports in {folder}"
                ) from error
            raise ProviderError(
                f"cannot make a report in {folder}: {error.strerror}; it takes root, and a "
                "writable mount"
            ) from error
        if driver not in TEES:
            raise ProviderError(f'the TEE driver "{driver}" is neither TDX nor SEV-SNP')
        self.tee = TEES[driver]

    def quote(self, report_data: bytes) -> bytes:
        for _ in range(ATTEMPTS):
            if (wait := self._not_before - time.monotonic()) > 0:
                self._sleep(wait)
            if self.tee == "sev-snp":
                self._not_before = time.monotonic() + PAUSE_SECONDS
            try:
                self._latest = evidence = self._report(report_data)
            except _TryAgain as fault:
                reason = str(fault)
            except OSError as error:
                reason = error.strerror or str(error)
                if error.errno not in _PASSING:
                    break
            else:
                return evidence
            self._not_before = time.monotonic() + PAUSE_SECONDS
        raise ProviderError(f"the {self.tee} driver gave no evidence: {reason}")

    def collateral(self) -> bytes:
        """For the latest evidence, since new firmware changes which collateral fits."""
        return relayed(self._source, self._latest or self.quote(bytes(64)))

    def _report(self, report_data: bytes) -> bytes:
        with self._entry() as entry:
            generation = int((entry / "generation").read_text())
            if self.tee == "sev-snp":
                (entry / "privlevel").write_text((entry / "privlevel_floor").read_text())
                generation += 1
            (entry / "inblob").write_bytes(report_data)
            evidence = (entry / "outblob").read_bytes()
            if evidence and self.tee == "sev-snp":
                evidence += (entry / "auxblob").read_bytes()
            # Each write counts once, so another count means that someone else wrote here too.
            if int((entry / "generation").read_text()) != generation + 1:
                raise _TryAgain("another process changed the request")
        try:
            fits = layouts.report_data_of(evidence) == report_data
        except TollhouseError:
            raise _TryAgain("the report is empty or cut short") from None
        if not fits:
            raise _TryAgain("the report carries other report_data")
        return evidence

    @contextmanager
    def _entry(self) -> Iterator[Path]:
        entry = self._folder / f"tollhouse-{secrets.token_hex(8)}"
        entry.mkdir()
        try:
            yield entry
        finally:
            with suppress(OSError):
                entry.rmdir()
