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
        "tools": [tool_document(tool) for tool in manifest.tools],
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
    """A reader of version 1 would take every price for flat, and for the only one on its route."""
    needs_2 = (
        tool.when or (tool.price and tool.price.depends_on_answer) for tool in manifest.tools
    )
    return 2 if manifest.mcp or any(needs_2) else 1


def owners_hash(owners: Iterable[str]) -> str:
    """SHA-256, in hex, of the owners as a sorted, compact JSON list."""
    return hashlib.sha256(msgspec.json.encode(sorted(set(owners)))).hexdigest()


def tool_document(tool: Tool) -> dict[str, Any]:
    """A tool in manifest form, with its rules as they are enforced."""
    rules = {
        "price": tool.price and tool.price.document(),
        "auth": tool.access and tool.access.rule,
        "when": tool.when,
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
