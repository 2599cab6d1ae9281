"""Brings a draft into the author's manifest: the service gives shapes, and the author rules."""

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tollhouse.importer.draft import RULES, Draft, Json, unused
from tollhouse.importer.schemas import properties_of
from tollhouse.manifest.document import read_document
from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.files import manifest_for_label
from tollhouse.manifest.model import Manifest, Tool
from tollhouse.manifest.patterns import PLACEHOLDER, REST, endpoint_pattern
from tollhouse.manifest.routes import BadPath, route_key

_OF_THE_SERVICE = ("title", "description", "method", "endpoint", "inputSchema")


@dataclass(frozen=True, slots=True)
class Merged:
    document: Json
    manifest: Manifest
    changes: list[str]
    notes: list[str]


def merge(existing: Json, draft: Draft, prices: Mapping[str, int]) -> Merged:
    """Raises ManifestError if the result would not load."""
    if not draft.tools:
        why = next(iter(draft.notes), "no tool is listed, or no operation on a chosen path")
        raise ManifestError(f"found nothing to sell: {why}")
    before = read_document(existing)
    document = copy.deepcopy(existing)
    changes = list(_merge_app_rules(document, draft))
    notes = list(draft.notes)
    tools: list[Json] = document.get("tools") or []
    document["tools"] = tools
    described = _with_rests(draft.tools, before)
    sources = _pair(tools, described)
    for index, tool in enumerate(tools):
        name = quoted(tool["name"])
        if index not in sources:
            notes.append(f"{name} is kept, though the service does not list it")
            continue
        found = described[sources[index]]
        notes += (f"{name} {note}" for note in _disagreements(tool, found))
        if changed := _update(tool, found):
            changes.append(f"Changed {name}: {', '.join(changed)}")

    names, known, paired = {tool["name"] for tool in tools}, len(tools), set(sources.values())
    priced = {_route(tool.endpoint) for tool in before.tools if tool.price and tool.endpoint}
    for tool in (each for index, each in enumerate(described) if index not in paired):
        if "endpoint" in tool:  # an MCP tool's name is the server's own
            names.add(name := unused(tool["name"], names))
            tool["name"] = name
        # A price to edit, and one that keeps a neighbour's off it, unless that applies today.
        if _route(tool.get("endpoint")) not in priced:
            tool[RULES] = {"price": {"credits": 0}} | tool[RULES]
        tools.append(tool)
    _set_prices(tools, prices)

    try:
        manifest = manifest_for_label(document)
    except ManifestError as error:
        raise ManifestError(f"the manifest would not load: {error}") from None
    for old, new in zip(before.tools, manifest.tools, strict=False):
        if old.price != new.price:
            change = f"from {old.price or 'free'} to {new.price or 'free'}"
            changes.append(f"Repriced {quoted(new.name)} {change}")
    changes += map(_added, manifest.tools[known:])
    return Merged(document, manifest, changes, notes + list(_still_open(manifest, draft)))


def _merge_app_rules(document: Json, draft: Draft) -> Iterator[str]:
    rules = document[RULES] = document.get(RULES) or {}
    for key, value in draft.rules.items():
        if rules.get(key) != value and (key == "mcp" or not rules.get(key)):
            rules[key] = value
            yield f"Set {key} to {quoted(value)}"


def _set_prices(tools: list[Json], prices: Mapping[str, int]) -> None:
    for pattern, credits in prices.items():
        named = [t for t in tools if t["name"] == pattern or fnmatchcase(t["name"], pattern)]
        if not named:
            names = ", ".join(tool["name"] for tool in tools[:20])
            raise ManifestError(f"no tool's name fits {quoted(pattern)}; the tools are {names}")
        for tool in named:
            rules = tool[RULES] = tool.get(RULES) or {}
            rules["price"] = (rules.get("price") or {}) | {"credits": credits}


def _route(endpoint: str | None) -> Hashable:
    try:
        return endpoint and endpoint_pattern(endpoint)
    except BadPath:
        return endpoint


def _with_rests(found: list[Json], before: Manifest) -> list[Json]:
    """Where the author has written {name...}, a new {name} would take its calls, for nothing."""
    patterns = {endpoint_pattern(tool.endpoint) for tool in before.tools if tool.endpoint}
    rests = {(*pattern[:-1], None) for pattern in patterns if REST in pattern} - patterns
    tools = copy.deepcopy(found)
    for tool in tools:
        if "endpoint" in tool and _route(tool["endpoint"]) in rests:
            tool["endpoint"] = tool["endpoint"].rstrip("/")[:-1] + "...}"
    return tools


def _pair(tools: list[Json], found: list[Json]) -> dict[int, int]:
    """For each of the author's tools, the one in the draft that it stands for."""

    def operation(tool: Json, route: Hashable) -> Hashable:
        return route and ((tool.get("method") or "POST").upper(), route)

    keys: list[Callable[[Json], Hashable]] = [
        lambda tool: operation(tool, tool.get("endpoint")),
        lambda tool: operation(tool, _route(tool.get("endpoint"))),
        lambda tool: (tool["name"], bool(tool.get("endpoint"))),  # the operation has moved
    ]
    pairs: dict[int, int] = {}
    for key in keys:
        taken = set(pairs.values())
        free = {key(each): index for index, each in enumerate(found) if index not in taken}
        for index, tool in enumerate(tools):
            if index not in pairs and (wanted := key(tool)) and wanted in free:
                pairs[index] = free[wanted]
    return pairs


def _disagreements(tool: Json, found: Json) -> Iterator[str]:
    ours = tool.get(RULES) or {}
    for key, value in found[RULES].items():
        if key != "in" and ours.get(key) not in (None, value):
            yield f"keeps its {key}, {quoted(ours[key])}; the description says {quoted(value)}"


def _update(tool: Json, found: Json) -> list[str]:
    """Returns the names of what has changed."""
    ours, theirs = tool.get(RULES) or {}, found[RULES]
    fresh = {key: found[key] for key in _OF_THE_SERVICE if key in found}
    if ours.get("when"):  # one of several for this operation, each in the author's own words
        fresh |= {key: tool[key] for key in ("title", "description") if key in tool}

    # The author may have placed an argument that the description leaves out.
    described = {*PLACEHOLDER.findall(tool.get("endpoint") or ""), *_arguments(tool, found)}
    places = {n: place for n, place in (ours.get("in") or {}).items() if n not in described}
    places |= theirs.get("in", {})
    rules = theirs | {key: rule for key, rule in ours.items() if rule is not None} | {"in": places}
    if not places:
        del rules["in"]

    changed = [key for key, value in fresh.items() if tool.get(key) != value]
    changed += [key for key in rules | ours if (rules.get(key) or None) != (ours.get(key) or None)]
    tool |= fresh | ({RULES: rules} if rules or ours else {})
    return changed


def _arguments(*tools: Json) -> Iterator[str]:
    for tool in tools:
        yield from properties_of(tool.get("inputSchema") or {})


def _added(tool: Tool) -> str:
    route = f" ({tool.method} {tool.endpoint})" if tool.endpoint else ""
    return f"Added {quoted(tool.name)}{route}: {tool.price or 'free'}"


def _still_open(manifest: Manifest, draft: Draft) -> Iterator[str]:
    for method, path in draft.left_out:
        try:
            route = manifest.route(route_key(path))
        except BadPath:
            continue
        if route.declared:
            yield f"{method} {quoted(path)[1:-1]} was not imported, but another route lets it in"
