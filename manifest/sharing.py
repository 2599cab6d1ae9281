"""Settles the rules of tools that have one route.

An access rule covers its route. So does a price, unless methods or `when` tell the tools apart.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.fields import Fields
from tollhouse.manifest.model import Tool, dearest_of
from tollhouse.manifest.patterns import Pattern


@dataclass(frozen=True, slots=True)
class Entry:
    """A tool as declared, before we look at the others on its route."""

    tool: Tool
    pattern: Pattern | None
    rules: Fields
    is_mcp_tool: bool

    def states(self, key: str) -> bool:
        return self.rules.members.get(key) is not None


def share_routes(entries: Sequence[Entry]) -> tuple[Tool, ...]:
    routes: dict[Pattern, dict[int, Entry]] = {}
    for index, entry in enumerate(entries):
        if entry.pattern is not None:
            routes.setdefault(entry.pattern, {})[index] = entry
    tools = [entry.tool for entry in entries]
    for route in routes.values():
        for index, tool in zip(route, _settled(list(route.values())), strict=True):
            tools[index] = tool
    return tuple(tools)


def _settled(route: list[Entry]) -> Iterable[Tool]:
    pricing = [entry for entry in route if entry.states("price") or entry.tool.when]
    differ = any(e.tool.when or e.tool.price != pricing[0].tool.price for e in pricing)
    by_method = differ and all(entry.tool.method for entry in pricing)
    groups: dict[str | None, list[Entry]] = {}
    for entry in route:
        groups.setdefault((entry.tool.method or "POST") if by_method else None, []).append(entry)
    declarers = {method: _price_declarer(group) for method, group in groups.items()}
    dearest = dearest_of(entry.tool for entry in pricing)
    guarded = _declarer(route, "auth", "access")
    for entry in route:
        tool = entry.tool
        if by_method:  # so that the served manifest, where every tool has a price, reads alike
            tool = replace(tool, method=tool.method or "POST")
        priced = declarers[tool.method if by_method else None] or dearest
        if priced and priced.price != tool.price and not tool.when:
            tool = replace(tool, price=priced.price, shares_price=True)
        yield replace(tool, access=guarded.access) if guarded else tool


def _price_declarer(group: list[Entry]) -> Tool | None:
    """Of tools that no method tells apart. None if they have no one price."""
    first = next((entry.tool for entry in group if entry.tool.when), None)
    if first is None:
        return _declarer(group, "price", "price", "; give each its own `method` or `when`")
    taken: dict[object, Tool] = {}
    for entry in group:
        tool, other = entry.tool, first
        if tool.when.keys() != first.when.keys():
            complaint = f"must name the same places as that of {quoted(other.name)}"
        elif (other := taken.setdefault(tuple(tool.when.values()), tool)) is not tool:
            complaint = f"is the same as that of {quoted(other.name)}"
        else:
            continue
        raise ManifestError(entry.rules.about("when", f"{complaint}, which has the same route"))
    return None


def _declarer(entries: list[Entry], key: str, attribute: str, advice: str = "") -> Tool | None:
    """The first tool that states the rule `key`. Any other must agree with it."""
    stating = [entry for entry in entries if entry.states(key)]
    for entry in stating[1:]:
        first = stating[0].tool
        if getattr(first, attribute) != getattr(entry.tool, attribute):
            complaint = f"differs from that of {quoted(first.name)}, which has the same route"
            raise ManifestError(entry.rules.about(key, complaint + advice))
    return stating[0].tool if stating else None
