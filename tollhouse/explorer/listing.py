"""The tools that one attestation proved, and the page's orders for them."""

from typing import Any

import msgspec

from tollhouse.client.attestation import Attestation
from tollhouse.client.errors import BadRequest
from tollhouse.client.messages import invoke
from tollhouse.manifest.invocation import Invocation, callable_tools
from tollhouse.manifest.mcp_catalogue import object_schema
from tollhouse.manifest.model import Tool
from tollhouse.wire.strict_json import read_json

Document = dict[str, Any]

_REPLACED = "the app has been replaced since this page showed it"


class Order(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """One call, with the terms that the person saw when they agreed to it."""

    edition: str
    tool: int  # its place in that edition's list
    arguments: str  # JSON, as text, so that no number is rounded
    approved: int = 0


def edition_of(attestation: Attestation) -> str:
    """It changes with the image or the price list."""
    return f"{attestation.image_digest} {(attestation.manifest_hash or b'').hex()}"


def insist_on(edition: str, attestation: Attestation | None) -> None:
    if attestation is None or edition_of(attestation) != edition:
        raise BadRequest(_REPLACED)


def schema_text(tool: Tool) -> str:
    """As text, since a browser would round its numbers."""
    return msgspec.json.encode(object_schema(tool)).decode()


class Listing:
    def __init__(self, attestation: Attestation) -> None:
        if attestation.served is None:
            raise BadRequest("the manager has no app at this address")
        self._served = attestation.served
        self._tools = callable_tools(self._served.manifest)
        self.edition = edition_of(attestation)

    def document(self) -> Document:
        return {
            "name": self._served.name,
            "edition": self.edition,
            "tools": list(map(_describe, self._tools)),
        }

    def tool_for(self, order: Order) -> Tool:
        if not (order.edition == self.edition and 0 <= order.tool < len(self._tools)):
            raise BadRequest(_REPLACED)
        return self._tools[order.tool]

    def request_for(self, order: Order) -> Invocation:
        tool, arguments = self.tool_for(order), order.arguments.encode()
        try:
            if not isinstance(read_json(arguments), dict):
                raise ValueError("they must be a JSON object")
            return invoke(self._served, tool, arguments, None)
        except ValueError as error:
            raise BadRequest(f"the arguments cannot be sent: {error}") from None


def _describe(tool: Tool) -> Document:
    return {
        "name": tool.name,
        "title": tool.title,
        "description": tool.description,
        "route": f"{tool.method or 'POST'} {tool.endpoint}" if tool.endpoint else "MCP",
        "schema": schema_text(tool),
        "files": [name for name, place in tool.places.items() if place == "file"],
        "price": tool.price and tool.price.document(),
        "access": tool.access and tool.access.label,
    }
