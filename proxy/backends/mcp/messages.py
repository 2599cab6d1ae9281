"""What an app's MCP server says, and what of it a caller may be given. No I/O."""

import re

import msgspec
from msgspec import Raw, Struct

from tollhouse.wire import mcp
from tollhouse.wire.mcp import Result, failure

Members = dict[str, Raw]

TOOL_FAILED = 422  # the status by which the charge rule knows `isError`

_ERROR_CHARACTERS = 16_000
_ESCAPES = re.compile(
    rb"(\\\\|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)|\\u[dD][89a-fA-F][0-9a-fA-F]{2}"
)
_NOT_SET = (b"false", b"null")


class Fault(Struct, gc=False):
    code: int = 0
    message: str = ""


class Said(Struct, gc=False):
    """Any message. Values stay as they were written, so no number is rounded."""

    id: mcp.Id | None = None
    method: str | None = None
    params: Members | None = None
    result: Members | None = None
    error: Fault | None = None


_SAID = msgspec.json.Decoder(Said)
_MEMBERS = msgspec.json.Decoder(Members)


def read_said(text: bytes) -> Said | None:
    """Broken characters, as of a string cut in half, are replaced: many clients refuse them."""
    if not text.isascii():
        text = text.decode("utf-8-sig", "replace").encode()
    return _decoded(text) or _decoded(_ESCAPES.sub(lambda found: found[1] or rb"\ufffd", text))


def _decoded(text: bytes) -> Said | None:
    try:
        return _SAID.decode(text)
    except (ValueError, RecursionError):
        return None


def outcome_of(status: int, said: Said | None, text: bytes) -> tuple[int, Result]:
    """The status for the charge rule, and the result. Only a tool's own success is a 200."""
    if said and said.error:
        reason = f"error {said.error.code}: {said.error.message[:_ERROR_CHARACTERS]}"
        return TOOL_FAILED, failure(f"the tool answered {reason}", {})
    if status != 200 or not said or said.result is None:
        # A 2xx that we cannot read may hold the result, and nobody pays for this answer.
        shown = b"" if 200 <= status < 300 else text[:_ERROR_CHARACTERS]
        start = shown.decode(errors="replace").strip() or "no result that can be read"
        return 502, failure(f"the tool answered {status}: {start}", {mcp.STATUS: status})
    members = said.result
    complete = bytes(members.pop("resultType", b"null")) in (b"null", b'"complete"')
    if not complete or not ("content" in members or "structuredContent" in members):
        reason = "the tool asked for more input or began a task, and neither is relayed"
        return 502, failure(reason, {mcp.REFUSAL: "not_relayed"})
    failed = bytes(members.get("isError", b"false")) not in _NOT_SET
    return TOOL_FAILED if failed else 200, _without_our_keys(members)


def kept_result(body: bytes) -> Result:
    return _without_our_keys(_MEMBERS.decode(body))


def _without_our_keys(members: Members) -> Result:
    """Clients take those for our word on what was charged."""
    result: Result = members
    if "_meta" in members:
        written = bytes(members.pop("_meta"))
        meta = _MEMBERS.decode(written) if written.startswith(b"{") else {}
        if theirs := {k: v for k, v in meta.items() if not k.startswith(mcp.OUR_PREFIX)}:
            result["_meta"] = theirs
    return result
