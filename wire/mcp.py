"""JSON-RPC messages in both eras of MCP: with a handshake, and with a version in each request."""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType, field

from tollhouse.wire.strict_json import read_outline

PATH = "/__privasys/mcp"

HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
MODERN = "2026-07-28"
VERSIONS = (MODERN, *HANDSHAKE_VERSIONS)

PROGRESS = "notifications/progress"
CANCELLED = "notifications/cancelled"

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
HEADER_MISMATCH = -32020
UNSUPPORTED_VERSION = -32022

# Our keys in `_meta`.
OUR_PREFIX = "tollhouse/"
PRICE = "tollhouse/price"
AUTH = "tollhouse/auth"
APPROVED = "tollhouse/billing-approved"
ASKED_PRICE = "tollhouse/billing-price"
CHARGED = "tollhouse/billing-charged"
USAGE = "tollhouse/billing-usage"
CALL_ID = "tollhouse/call-id"
IDEMPOTENCY_KEY = "tollhouse/idempotency-key"
REPLAYED = "tollhouse/replayed"
RECEIPT = "tollhouse/receipt"
REFUSAL = "tollhouse/refusal"
STATUS = "tollhouse/status"

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_KEY = "io.modelcontextprotocol/clientInfo"

_TOKEN_BYTES = 1024  # every notification repeats it

Id = int | str
Result = dict[str, Any]


class RpcError(Exception):
    """`status` is for the HTTP answer that carries it."""

    def __init__(
        self, code: int, message: str, status: int = 400, data: Mapping[str, object] | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.status = status
        self.data = data
        self.id: Id | None = None  # of a message that could be read no further

    def render(self, request_id: Id | Raw | UnsetType | None) -> bytes:
        error = {"code": self.code, "message": str(self)} | (
            {"data": self.data} if self.data else {}
        )
        request_id = self.id if request_id is None or request_id is UNSET else request_id
        return msgspec.json.encode({"jsonrpc": "2.0", "id": request_id, "error": error})


# A message lasts as long as its call, and decoded JSON can take forty times its bytes. So whatever
# has no fixed shape stays as it was written.


class Capabilities(Struct, frozen=True):
    elicitation: Raw = Raw()


class InputResponses(Struct, frozen=True):
    approve: Raw = Raw()


class Meta(Struct, frozen=True):
    version: str | None = field(default=None, name=VERSION_KEY)
    capabilities: Capabilities | None = field(default=None, name=CAPABILITIES_KEY)
    approved: str | None = field(default=None, name=APPROVED)
    idempotency_key: str | None = field(default=None, name=IDEMPOTENCY_KEY)
    receipt: bool = field(default=False, name=RECEIPT)
    progress_token: Raw = field(default=Raw(), name="progressToken")


class Params(Struct, frozen=True, rename="camel"):
    """What we read of any method's parameters."""

    meta: Meta = field(default=Meta(), name="_meta")
    name: str | None = None
    arguments: Raw = Raw()  # never decoded on their way to the app, so no number is rounded
    protocol_version: str | None = None
    request_id: Id | None = None
    request_state: str | None = None
    input_responses: InputResponses | None = None


class Message(Struct, frozen=True):
    jsonrpc: Literal["2.0"]
    method: str
    id: Id | UnsetType = UNSET  # a notification has none
    given: Params | None = field(default=None, name="params")

    @property
    def params(self) -> Params:
        return self.given or _NO_PARAMS

    @property
    def modern(self) -> bool:
        """Whether it is of the era that has no handshake."""
        return self.params.meta.version is not None or self.method == "server/discover"

    @property
    def progress_token(self) -> Raw | None:
        token = self.params.meta.progress_token
        return token if 0 < len(token) <= _TOKEN_BYTES and bytes(token) != b"null" else None

    def arguments(self) -> bytes:
        """Of a `tools/call`: a JSON object, as it was written."""
        written = bytes(self.params.arguments)
        if written.startswith(b"{"):
            return written
        if written in (b"", b"null"):
            return b"{}"
        raise RpcError(INVALID_PARAMS, "`arguments` must be an object", 200)

    def answer(self, result: Result) -> bytes:
        if self.modern:
            result = {"resultType": "complete", **result}
        return msgspec.json.encode({"jsonrpc": "2.0", "id": self.id, "result": result})


_NO_PARAMS = Params()
_MESSAGES = msgspec.json.Decoder(Message)


def read_message(text: bytes) -> Message:
    """Raises RpcError."""
    try:
        request_id = _id_of(read_outline(text))
        try:
            return _MESSAGES.decode(text)
        except msgspec.ValidationError as error:
            raise _invalid(str(error), request_id) from None
    except ValueError as error:
        raise RpcError(PARSE_ERROR, f"the message cannot be read as JSON: {error}") from None


def _id_of(document: object) -> Id | None:
    if not isinstance(document, dict):
        raise RpcError(INVALID_REQUEST, "send one JSON-RPC object; batches are not served")
    return document["id"] if type(document.get("id")) in (int, str) else None


def _invalid(reason: str, request_id: Id | None) -> RpcError:
    code = INVALID_PARAMS if "at `$.params" in reason else INVALID_REQUEST
    invalid = RpcError(code, f"the message is not a valid request: {reason[:200]}")
    invalid.id = request_id
    return invalid


def require_envelope(message: Message) -> None:
    meta = message.params.meta
    if meta.version is None or meta.capabilities is None:
        reason = f"params._meta must hold {VERSION_KEY} and {CAPABILITIES_KEY}"
        raise RpcError(INVALID_PARAMS, reason)


def require_known_version(message: Message) -> None:
    version = message.params.meta.version
    if version not in VERSIONS:
        data = {"supported": VERSIONS, "requested": version}
        raise RpcError(UNSUPPORTED_VERSION, "that protocol version is not supported", data=data)


def notification(method: str, params: Mapping[str, object]) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", "method": method, "params": params})


def failure(text: str, meta: Mapping[str, object]) -> Result:
    """A tool call that failed, in words that the model gets to read."""
    return {"content": [{"type": "text", "text": text}], "isError": True, "_meta": meta}
