"""Whether any caller could verify this evidence, under the most lenient of policies.

A manager runs this as a program, so that it never loads the verifiers itself.
"""

import sys
import time
from typing import get_args

import msgspec

from tollhouse.attestation import checks
from tollhouse.attestation.boot import check_boot
from tollhouse.attestation.examine import examine
from tollhouse.attestation.findings import Check
from tollhouse.attestation.policy import Policy, TcbStatus
from tollhouse.attestation.trial import Trial, Verdict

_LENIENT = Policy(tdx_statuses=get_args(TcbStatus), snp_crl_required=False)


def judge(trial: Trial) -> Verdict:
    found = examine(trial.evidence, trial.collateral, int(time.time()))

    def results(policy: Policy) -> list[Check]:
        return [
            found.signature,
            checks.revocation(found, policy),
            checks.tcb(found, policy),
            found.debug,
            checks.binding(found, trial.report_data, "as asked"),
        ]

    faults = _failures(results(_LENIENT))
    usual = results(Policy())
    if found.tee != "sev-snp":
        usual.append(check_boot(found.measurements, trial.boot_log, ()))
    return Verdict(faults, () if faults else _failures(usual))


def _failures(results: list[Check]) -> tuple[str, ...]:
    return tuple(str(check) for check in results if check.outcome == "failed")


if __name__ == "__main__":
    asked = msgspec.json.decode(sys.stdin.buffer.read(), type=Trial)
    sys.stdout.buffer.write(msgspec.json.encode(judge(asked)))
