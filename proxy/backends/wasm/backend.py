"""A Wasm app, as the gate sees it: something that turns an admitted request into an answer."""

from dataclasses import dataclass

from tollhouse.manifest.routes import decoded_path
from tollhouse.manifest.wit.rules import SCHEMA, rpc_path
from tollhouse.proxy.backends.wasm.pool import Pool
from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.exchange import Answer, Backend, Request, WholeAnswer
from tollhouse.proxy.rules.charge import cost_of_answer, is_chargeable
from tollhouse.sandbox.messages import Guest, failure
from tollhouse.wire.headers import JSON, NO_STORE, Headers


@dataclass(frozen=True, slots=True)
class WasmTarget:
    app: str
    guest: Guest
    concurrency: int | None  # None: as the limits say
    schema: bytes

    def body_limit(self, limits: Limits) -> int:
        return min(limits.body_bytes, limits.wasm_body_bytes)

    async def open(self, limits: Limits) -> Backend:
        return WasmBackend(self, limits)


class WasmBackend:
    def __init__(self, target: WasmTarget, limits: Limits) -> None:
        self._target = target
        self._body_limit = target.body_limit(limits)
        self._pool = Pool(target.app, target.guest, target.concurrency or limits.wasm_concurrency)
        # Only a tool's very endpoint runs its function, so it is the tool that the gate judged.
        self._numbers = {
            rpc_path(target.app, function["name"]): number
            for number, function in enumerate(target.guest.compiled.exports.functions)
        }

    async def send(self, request: Request, header_lines: bytes) -> Answer:
        number = self._numbers.get(decoded_path(request.path))
        if number is None:
            schema = rpc_path(self._target.app, SCHEMA)
            return _answer(404, failure("not_found", f"no such function; GET {schema} lists them"))
        if request.method != "POST":
            return _answer(405, failure("method_not_allowed", "use POST"), [(b"Allow", b"POST")])
        body = await request.read(self._body_limit)
        status, answer = await self._pool.call(number, body, request.owner)
        meter = request.context.meter
        if meter and is_chargeable(status):
            credits = await meter.fee_of_whole(answer)
        else:
            credits = cost_of_answer(request.context.price, status)
        return _answer(status, stating_cost(credits, answer))

    def close(self) -> None:
        self._pool.close()


def stating_cost(credits: int, answer: bytes) -> bytes:
    """RPC clients look for the charge in the body, which is a JSON object on one line."""
    if credits:
        return b'%b,"billing_charged":%d}\n' % (answer.removesuffix(b"}\n"), credits)
    return answer


def _answer(status: int, body: bytes, headers: Headers = ()) -> Answer:
    length = (b"Content-Length", b"%d" % len(body))
    return WholeAnswer(status, [JSON, NO_STORE, length, *headers], body)
