"""An app's tools as MCP presents them, and every method that only describes the server."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tollhouse.manifest.invocation import callable_tools
from tollhouse.manifest.model import Manifest, Tool
from tollhouse.wire import mcp
from tollhouse.wire.mcp import Message, Result, RpcError
from tollhouse.wire.mcp_headers import Mirror, mirrors_in

# What a name may not hold, and its greatest length: by the protocol, and by strict hosts.
_PROTOCOL_NAMES = re.compile(r"[^A-Za-z0-9._-]"), 128
_STRICT_NAMES = re.compile(r"[^A-Za-z0-9_-]"), 64
_CAPABILITIES: Mapping[str, object] = {"tools": {}}
# A load can change a price at any moment, so no client should keep the list.
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}


class Catalogue:
    """Built once for a manifest."""

    def __init__(self, manifest: Manifest, name: str, image_digest: str) -> None:
        tools = callable_tools(manifest)
        loose = _fitted([tool.name for tool in tools], *_PROTOCOL_NAMES)
        strict = _fitted(loose, *_STRICT_NAMES)
        self.tools = dict(zip(strict, tools, strict=True))
        # The first release listed the looser names, so they still call their tools.
        self._answers_to = dict(zip(loose, tools, strict=True)) | self.tools
        self.first_release_names = dict(zip(strict, loose, strict=True))
        self._mirrors = {id(tool): tuple(mirrors_in(object_schema(tool))) for tool in tools}
        self._identity = {"name": name, "version": image_digest}
        listing = [_describe(mcp_name, tool) for mcp_name, tool in self.tools.items()]
        self._listing = msgspec.Raw(msgspec.json.encode(listing))

    def find(self, message: Message) -> Tool:
        """The tool that a `tools/call` names."""
        name = message.params.name
        if name is None or name not in self._answers_to:
            reason = "`name` is missing" if name is None else f"unknown tool: {name[:200]}"
            raise RpcError(mcp.INVALID_PARAMS, reason, 200)
        return self._answers_to[name]

    def mirrors(self, tool: Tool) -> tuple[Mirror, ...]:
        """Of a tool of this catalogue."""
        return self._mirrors[id(tool)]

    def answer(self, message: Message) -> Result:
        """For any request but `tools/call`."""
        method, modern = message.method, message.modern
        if method == "tools/list":
            return {"tools": self._listing, **(_UNCACHED if modern else {})}
        if method == "ping" and not modern:
            return {}
        if method == "server/discover":
            return {
                "supportedVersions": mcp.VERSIONS,
                "capabilities": _CAPABILITIES,
                "_meta": {"io.modelcontextprotocol/serverInfo": self._identity},
                **_UNCACHED,
            }
        if method == "initialize" and not modern:
            asked, known = message.params.protocol_version, mcp.HANDSHAKE_VERSIONS
            return {
                "protocolVersion": asked if asked in known else known[0],
                "capabilities": _CAPABILITIES,
                "serverInfo": self._identity,
            }
        # With a handshake, a 404 would tell the client that its session has ended.
        status = 404 if modern else 200
        raise RpcError(mcp.METHOD_NOT_FOUND, f"unknown method: {method[:200]}", status)


def _fitted(names: Sequence[str], forbidden: re.Pattern[str], longest: int) -> list[str]:
    """A name that fits is kept, so no rewritten one can take another tool's place."""
    stems = [(forbidden.sub("_", given)[:longest], given) for given in names]
    kept = {stem for stem, given in stems if stem == given}
    repeats = Counter[str]()
    fitted: dict[str, None] = {}
    for stem, given in stems:
        name = stem
        while name in fitted or (name in kept and name != given):
            short = stem[: longest - 8]
            repeats[short] += 1
            name = f"{short}-{repeats[short] + 1}"
        fitted[name] = None
    return list(fitted)


def _describe(name: str, tool: Tool) -> dict[str, object]:
    sentences = [tool.description]
    meta: dict[str, object] = {}
    if price := tool.price:
        sentences.append(f"Each successful call charges {price}.")
        meta[mcp.PRICE] = price.document()
        if price.max:
            meta[mcp.ASKED_PRICE] = price.text
    if tool.access:
        sentences.append(f"It requires {tool.access.label}.")
        meta[mcp.AUTH] = tool.access.rule
    members = {
        "name": name,
        "title": tool.title or (tool.name if tool.name != name else ""),
        "description": "\n\n".join(filter(None, sentences)),
        "inputSchema": object_schema(tool),
        "_meta": meta,
    }
    return {key: value for key, value in members.items() if value}


def object_schema(tool: Tool) -> Mapping[str, Any]:
    """Clients reject the whole list for one schema of the wrong shape, so that one is left open."""
    schema = {"type": "object", **(tool.input_schema or {})}
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if isinstance(properties, dict) and any(isinstance(each, bool) for each in properties.values()):
        properties = schema["properties"] = {k: _as_object(v) for k, v in properties.items()}
    well_shaped = (
        schema["type"] == "object"
        and isinstance(schema.get("$schema", ""), str)
        and isinstance(properties, dict)
        and all(isinstance(each, dict) for each in properties.values())
        and isinstance(required, list)
        and all(isinstance(each, str) for each in required)
    )
    return schema if well_shaped else {"type": "object"}


def _as_object(schema: object) -> object:
    """JSON Schema's `true` and `false`, as the clients that want an object can read them."""
    return {} if schema is True else {"not": {}} if schema is False else schema
