"""Makes a quote and has it verified, so that a manager that nobody could trust is not ready."""

import asyncio
import secrets
import subprocess
import sys

import msgspec

from tollhouse.attestation.trial import Trial, Verdict
from tollhouse.proxy.core.errors import Refusal
from tollhouse.proxy.core.logs import log, log_bug
from tollhouse.proxy.evidence.quotes import Quotes

RETRY_SECONDS = 10
REPEAT_SECONDS = 600  # collateral expires, and firmware is revoked
VERIFIER_SECONDS = 120


class SelfCheck:
    def __init__(self, quotes: Quotes, boot_log: bytes | None, *, needed: bool) -> None:
        self._quotes = quotes
        self._boot_log = boot_log
        self._needed = needed
        self._verdict: Verdict | None = None
        self._judged = asyncio.Event()

    async def fault(self) -> str:
        """Why nobody could verify this manager, if so. Waits for the first verdict."""
        if self._needed:
            await self._judged.wait()
        return "; ".join(self._verdict.faults if self._verdict else ())

    async def keep_checking(self) -> None:
        while self._needed:
            try:
                verdict = await self._check()
            except Exception as error:  # whatever it is, /readyz must hear of it
                log_bug(error)
                verdict = Verdict((f"the check itself failed: {type(error).__name__}",))
            if verdict != self._verdict:
                _report(verdict)
            self._verdict = verdict
            self._judged.set()
            await asyncio.sleep(RETRY_SECONDS if verdict.faults else REPEAT_SECONDS)

    async def _check(self) -> Verdict:
        quotes, report_data = self._quotes, secrets.token_bytes(64)
        try:
            evidence = (await quotes.own(report_data)).quote
        except Refusal as refusal:
            return Verdict((f"no quote: {quotes.quote_fault or refusal.message}",))
        collateral = None
        lacks: tuple[str, ...] = ()
        try:
            collateral = await quotes.collateral()
        except Refusal:
            lacks = (f"no collateral: {quotes.collateral_fault or 'its service is slow'}",)
        trial = Trial(report_data, evidence, collateral, self._boot_log)
        verdict = await asyncio.to_thread(_judge, trial)
        if verdict.faults:
            return Verdict(lacks + verdict.faults)
        return Verdict((), lacks + verdict.warnings)


def _judge(trial: Trial) -> Verdict:
    command = [sys.executable, "-P", "-m", "tollhouse.attestation.self_check"]
    try:
        done = subprocess.run(
            command,
            input=msgspec.json.encode(trial),
            capture_output=True,
            timeout=VERIFIER_SECONDS,
            check=True,
        )
        return msgspec.json.decode(done.stdout, type=Verdict)
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError) as error:
        return Verdict((f"the verifier did not run: {error}",))


def _report(verdict: Verdict) -> None:
    if verdict.faults:
        log("self_check_failed", reason="; ".join(verdict.faults))
    else:
        log("self_check_passed", warnings=verdict.warnings)
