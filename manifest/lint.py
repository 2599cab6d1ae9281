"""What an author should know before publishing."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from tollhouse.manifest.errors import member_path, quoted
from tollhouse.manifest.mcp_paths import may_reach
from tollhouse.manifest.model import Manifest
from tollhouse.manifest.patterns import REST, Pattern, endpoint_pattern
from tollhouse.manifest.routes import route_key

_ABSENT = object()


def problems(manifest: Manifest) -> list[str]:
    """What would load, but not do as it says."""
    names = Counter(tool.name for tool in manifest.tools)
    return [
        *manifest.ignored,
        *_shadowed(manifest),
        *(
            f"tool {quoted(tool.name)}: a price on an MCP server's path is charged for every "
            f'message, not for each tool; add "x-privasys": {{"mcp": {quoted(tool.endpoint)}}} at '
            "the top level, and list the server's tools with their prices and no `endpoint`"
            for tool in manifest.tools
            if tool.price and tool.endpoint and route_key(tool.endpoint).endswith("/mcp")
        ),
        *(
            f"tool {quoted(tool.name)} cannot be called: its endpoint is under the MCP server's"
            for tool in manifest.tools
            if manifest.mcp and tool.endpoint and may_reach(manifest.mcp, route_key(tool.endpoint))
        ),
        *(
            f"{count} tools are named {quoted(name)}: fees and agents cannot tell them apart"
            for name, count in names.items()
            if count > 1
        ),
        *(
            f"tool {quoted(tool.name)}: a caller who hangs up before the app reports its counts "
            "pays for none; add `at_least` to the price, or an empty list to accept that"
            for tool in manifest.tools
            if (price := tool.price)
            and price.at_least is None
            and any(meter.pointers for meter in price.meters)
        ),
    ]


def _shadowed(manifest: Manifest) -> Iterator[str]:
    """The closer match wins whatever its method, though the app would run the other tool."""
    routed = [(endpoint_pattern(tool.endpoint), tool) for tool in manifest.tools if tool.endpoint]
    methods: dict[Pattern, set[str]] = {}
    for pattern, tool in routed:
        methods.setdefault(pattern, set()).add(tool.method or "POST")
    for pattern, tool in routed:
        closer = methods.get((*pattern[:-1], None)) if REST in pattern else None
        if closer and (tool.price or tool.access) and (tool.method or "POST") not in closer:
            yield (
                f"tool {quoted(tool.name)}: a path with one last segment gets the rules of the "
                "tool that has {name} there; write {name...} in both"
            )


def advice(manifest: Manifest) -> Iterator[str]:
    for tool in manifest.tools:
        name = f"tool {quoted(tool.name)}"
        if not (tool.endpoint or manifest.mcp):
            yield f'{name} cannot be called: its `endpoint` is not a path such as "/browse"'
        elif tool.shares_price:
            yield f"{name} shares the price of its route; or give each tool a `method` and a price"
        elif tool.role == "config" and not (tool.access or _configures(manifest, tool.endpoint)):
            yield f'{name} is open to anyone: it is not the configure route; add "auth": "owner"'
    if not manifest.deny_undeclared and any(tool.price or tool.access for tool in manifest.tools):
        yield (
            "any route that is not listed is free and public, another way into a priced tool "
            'included; add "x-privasys": {"undeclared": "deny"} at the top level'
        )


def _configures(manifest: Manifest, endpoint: str) -> bool:
    return bool(manifest.configure and manifest.configure.matches(route_key(endpoint)))


def differences(file: Any, image: Any, where: str = "") -> Iterator[str]:
    """Each place at which two manifests differ. Spacing and the order of keys do not count."""
    if where == "tools" and (ours := _by_name(file)) and (theirs := _by_name(image)):
        for name in {**ours, **theirs}:
            tool = f"tools[{quoted(name)}]"
            yield from differences(ours.get(name, _ABSENT), theirs.get(name, _ABSENT), tool)
        if ours.keys() == theirs.keys() and list(ours) != list(theirs):
            yield "tools: the order differs"
    elif isinstance(file, dict) and isinstance(image, dict):
        for key in {**file, **image}:
            member = member_path(where, key)
            yield from differences(file.get(key, _ABSENT), image.get(key, _ABSENT), member)
    elif isinstance(file, list) and isinstance(image, list) and len(file) == len(image):
        for index, pair in enumerate(zip(file, image, strict=True)):
            yield from differences(pair[0], pair[1], f"{where}[{index}]")
    elif type(file) is not type(image) or file != image:
        yield f"{where}: {_shown(file)} in the file, {_shown(image)} in the image"


def _by_name(tools: Any) -> dict[str, Any] | None:
    if not isinstance(tools, list):
        return None
    named = {tool["name"]: tool for tool in tools}
    return named if len(named) == len(tools) else None


def _shown(value: Any) -> str:
    return "absent" if value is _ABSENT else quoted(value)
