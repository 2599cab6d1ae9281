"""Passes an app's answer to the caller as it arrives."""

from tollhouse.proxy.core.exchange import Answer, AppFault, Refusal, Reply
from tollhouse.wire.headers import Headers


async def relay(answer: Answer, headers: Headers, reply: Reply) -> None:
    more = not answer.complete
    await reply.send(answer.status, headers, answer.take(), more, answer.reason)
    while more:
        await answer.wait()
        more = not answer.complete
        await reply.write(answer.take(), more)


def refusal_for(fault: AppFault) -> Refusal:
    if fault.timed_out:
        return Refusal(504, "app_timeout", "upstream timed out", plain=True)
    code = "app_failed" if fault.reached else "app_unreachable"
    return Refusal(502, code, "upstream unavailable", plain=True)
