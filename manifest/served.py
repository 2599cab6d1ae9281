"""The body of `GET /__privasys/manifest`. Its hash is in the leaf, so it proves the price list."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from tollhouse.manifest.document import read_document
from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.fields import Fields, parse_json
from tollhouse.manifest.invocation import Invoker
from tollhouse.manifest.model import Configure, Manifest, Tool
from tollhouse.manifest.patterns import REST, Pattern, endpoint_pattern
from tollhouse.manifest.price import Price

VERSIONS = (1, 2)
MAX_DEPTH = 256  # the most that a manager can be set to accept in a label


@dataclass(frozen=True, slots=True)
class Served:
    manifest: Manifest
    name: str
    issuer: str
    audience: str
    command: tuple[str, ...]
    volumes: tuple[str, ...]
    document: Mapping[str, Any]
    invoker: Invoker = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "invoker", Invoker(self.manifest))


def serve_manifest(
    manifest: Manifest,
    *,
    name: str,
    issuer: str,
    audience: str,
    port: int | None,
    command: Sequence[str],
    volumes: Sequence[str],
    owners: Iterable[str],
    configure: Configure | None,
    extra: Mapping[str, Any] | None = None,
) -> bytes:
    """The same arguments always give the same bytes."""
    document = {
        "version": _version_for(manifest),
        "name": name,
        "tools": _tool_documents(manifest),
        "issuer": issuer,
        "audience": audience,
        "port": port,
        "command": list(command),
        "volumes": list(volumes),
        "owners_hash": owners_hash(owners),
        "configure": configure
        and {
            "endpoint": configure.path,
            "method": configure.method,
            "optional": configure.optional,
        },
        "surfaces": manifest.surfaces.describe(),
        "x-privasys": {
            "undeclared": "deny" if manifest.deny_undeclared else "allow",
            **({"mcp": manifest.mcp} if manifest.mcp else {}),
            **({"env": manifest.env} if manifest.env else {}),
        },
        "sealed_billing": "strict",
        **(extra or {}),
    }
    return msgspec.json.encode(document) + b"\n"


def _version_for(manifest: Manifest) -> int:
    needs_2 = manifest.mcp or _routes_of_several_prices(manifest)
    return 2 if needs_2 or any(map(_would_be_misread, manifest.tools)) else 1


def _would_be_misread(tool: Tool) -> bool:
    """A reader of version 1 takes a price for flat, and knows neither `in` nor {name...}."""
    usual = ("path", "query") if tool.method in ("GET", "HEAD") else ("body",)
    return bool(
        tool.when
        or (tool.price and tool.price.depends_on_answer)
        or any(place not in usual for place in tool.places.values())
        or REST in endpoint_pattern(tool.endpoint)
    )


def _routes_of_several_prices(manifest: Manifest) -> set[Pattern]:
    prices: dict[Pattern, set[Price | None]] = {}
    for tool in manifest.tools:
        if tool.endpoint:
            prices.setdefault(endpoint_pattern(tool.endpoint), set()).add(tool.price)
    return {pattern for pattern, found in prices.items() if len(found) > 1}


def _tool_documents(manifest: Manifest) -> list[dict[str, Any]]:
    """A tool that is free beside a priced one says so, or a reader would give it that price."""
    mixed = _routes_of_several_prices(manifest)
    documents = list(map(tool_document, manifest.tools))
    for tool, document in zip(manifest.tools, documents, strict=True):
        if tool.endpoint and not tool.when and endpoint_pattern(tool.endpoint) in mixed:
            document.setdefault("x-privasys", {}).setdefault("price", {"credits": 0})
    return documents


def owners_hash(owners: Iterable[str]) -> str:
    """SHA-256, in hex, of the owners as a sorted, compact JSON list."""
    return hashlib.sha256(msgspec.json.encode(sorted(set(owners)))).hexdigest()


def tool_document(tool: Tool) -> dict[str, Any]:
    """A tool in manifest form, with its rules as they are enforced."""
    rules = {
        "price": tool.price and tool.price.document(),
        "auth": tool.access and tool.access.rule,
        "when": tool.when,
        "in": tool.places,
    }
    members = {
        "name": tool.name,
        "title": tool.title,
        "description": tool.description,
        "endpoint": tool.endpoint,
        "method": tool.method,
        "role": tool.role,
        "inputSchema": tool.input_schema,
        "x-privasys": {key: rule for key, rule in rules.items() if rule},
    }
    return {key: value for key, value in members.items() if value}


def read_served(body: bytes) -> Served:
    try:
        top = Fields(parse_json(body.decode(), MAX_DEPTH))
        if (version := top.members.get("version")) not in VERSIONS:
            raise ManifestError(f"its version is {quoted(version)}; this program reads 1 and 2")
        # A load may put its own configure gate on a priced route, and the price then stands.
        manifest = read_document({**top.members, "configure": None})
        configure = read_document({"configure": top.members.get("configure")}).configure
        return Served(
            manifest=replace(manifest, configure=configure),
            name=top.text("name"),
            issuer=top.text("issuer"),
            audience=top.text("audience"),
            command=tuple(top.texts("command")),
            volumes=tuple(top.texts("volumes")),
            document=top.members,
        )
    except (ManifestError, ValueError) as error:
        raise ManifestError(f"the served manifest cannot be read: {error}") from None
