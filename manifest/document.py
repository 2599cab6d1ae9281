"""Turns a manifest's JSON into the rules that are enforced."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.fields import Fields
from tollhouse.manifest.mcp_paths import TOOLS_PATH, has_plain_route
from tollhouse.manifest.model import Configure, Manifest, Tool
from tollhouse.manifest.patterns import PLACEHOLDER, Pattern, endpoint_pattern
from tollhouse.manifest.routes import RESERVED, BadPath, route_key
from tollhouse.manifest.rules import ACCESS_RULES, read_access, read_places, read_price, read_when
from tollhouse.manifest.sharing import Entry, share_routes
from tollhouse.manifest.surfaces import METHODS, read_surfaces

MAX_NAME = 256  # a tool's name goes into every fee
MAX_VARIABLES = 64

_EXTENSION = "x-privasys"
_VARIABLE = re.compile("[A-Za-z_][A-Za-z0-9_]{0,127}")
_NEVER_PRICED = (".well-known", "__privasys")
# Parameters as other routers write them. Taken literally, these would match no real request.
_FOREIGN_PARAMETER = re.compile(r"^:|[{}<>*]|^\[.*\]$")


def read_document(document: object, static_prefixes: Iterable[str] = ()) -> Manifest:
    top = Fields(document)
    ignored = top.misspelt(("tools", "configure", "config_api", "surfaces", _EXTENSION))
    options = top.child(_EXTENSION)
    ignored += options.misspelt(("undeclared", "mcp", "env"))
    ignored += _misplaced(top, "a tool's") + _misplaced(options, "a tool's")
    if options.text("undeclared") not in ("", "allow", "deny"):
        options.refuse("undeclared", '"allow" or "deny"')

    mcp = _path(options, "mcp") if options.text("mcp") else None
    if mcp and ("{" in mcp or route_key(mcp).startswith(RESERVED)):
        options.refuse("mcp", 'the fixed path of the app\'s MCP server, such as "/mcp"')
    if mcp and options.text("undeclared") == "allow":
        raise ManifestError(options.about("undeclared", "cannot be allowed beside `mcp`"))

    listed = top.get("tools", list) or []
    entries = [_read_tool(index, entry, mcp, ignored) for index, entry in enumerate(listed)]
    _check_mcp_tools([entry.tool for entry in entries if entry.is_mcp_tool])
    configure = _read_configure(top, entries, ignored)
    entries = [_without_uncollectable_price(entry, configure, ignored) for entry in entries]
    tools = share_routes(entries)

    closed = [
        (endpoint_pattern(tool.endpoint), f"the tool {quoted(tool.name)}")
        for tool in tools
        if tool.endpoint and (tool.price or tool.access or tool.when)
    ]
    if mcp:
        closed.append((endpoint_pattern(mcp), "the MCP server"))
    if configure:
        closed.append((endpoint_pattern(configure.path), "the configure route"))
    section = top.child("configure")
    status = [_path(section, key) for key in ("readiness_path", "status_path") if section.text(key)]
    return Manifest(
        tools=tools,
        configure=configure,
        surfaces=read_surfaces(top.child("surfaces"), static_prefixes, closed),
        deny_undeclared=bool(mcp) or options.text("undeclared") == "deny",
        ignored=tuple(ignored),
        status_paths=tuple(status),
        mcp=mcp,
        env=_variables(options),
    )


def _check_mcp_tools(tools: list[Tool]) -> None:
    """The server tells them by name alone, so a second price for one name would go unpaid."""
    names = Counter(tool.name for tool in tools)
    for tool in tools:
        if names[tool.name] > 1 or tool.when:
            rule = "a tool of the MCP server is listed once, with no `when`"
            raise ManifestError(f"tool {quoted(tool.name)}: {rule}")
        if not has_plain_route(tool.name):
            rule = f"its name must not lead out of {TOOLS_PATH} when it is read as a path"
            raise ManifestError(f"tool {quoted(tool.name)}: {rule}")


def _variables(options: Fields) -> tuple[str, ...]:
    names = options.texts("env")
    if len(names) > MAX_VARIABLES or not all(map(_VARIABLE.fullmatch, names)):
        options.refuse("env", f'up to {MAX_VARIABLES} names, such as ["OPENAI_API_KEY"]')
    return tuple(dict.fromkeys(names))


def _misplaced(fields: Fields, whose: str) -> list[str]:
    return [
        fields.about(key, f"is ignored here; it belongs in {whose} `{_EXTENSION}`")
        for key in ("price", "credits", "auth", "when")
        if key in fields.members
    ]


def _read_tool(index: int, entry: object, mcp: str | None, ignored: list[str]) -> Entry:
    unnamed = Fields(entry, path=f"tools[{index}]")
    name = unnamed.text("name")
    if not (0 < len(name) <= MAX_NAME and name.isprintable() and name.strip()):
        unnamed.refuse("name", f"1 to {MAX_NAME} printable characters, not all spaces")
    fields = Fields(entry, f"tool {quoted(name)}: ")
    rules = fields.child(_EXTENSION)
    ignored += fields.misspelt(("endpoint", "role", _EXTENSION))
    ignored += rules.misspelt(("price", "auth", "when")) + _misplaced(fields, "the tool's")
    if "credits" in rules.members:
        ignored.append(rules.about("credits", "is ignored here; it belongs in `price`"))
    schema = fields.child("inputSchema")
    ignored += _misplaced(schema.child(_EXTENSION), "the tool's own")
    try:
        access = read_access(rules.text("auth"))
    except ValueError:
        rules.refuse("auth", ACCESS_RULES)

    endpoint = fields.text("endpoint")
    pattern = _pattern(endpoint)
    is_mcp_tool = bool(mcp) and not endpoint
    if mcp and endpoint and pattern in (None, endpoint_pattern(mcp)):
        fields.refuse("endpoint", "absent for a tool of the MCP server, or else another path")
    if access and not is_mcp_tool:
        _path(fields, "endpoint")
    tool = Tool(
        name=name,
        endpoint="" if pattern is None else "/" + endpoint.removeprefix("/"),
        method=_method(fields),
        description=fields.text("description"),
        input_schema=fields.get("inputSchema", dict),
        role=fields.text("role"),
        price=read_price(rules.child("price"), ignored),
        access=access,
        title=fields.text("title"),
        when=read_when(rules),
        places=read_places(rules),
    )
    _check_places(tool, rules)
    return Entry(tool, pattern, rules, is_mcp_tool)


def _check_places(tool: Tool, rules: Fields) -> None:
    in_body = set(tool.places.values()) - {"path", "query"}
    if (tool.when or in_body) and tool.method in ("GET", "HEAD"):
        key = "when" if tool.when else "in"
        raise ManifestError(rules.about(key, f"needs a body, which {tool.method} has not"))
    if tool.when and tool.sends_form:
        raise ManifestError(rules.about("when", "needs a JSON body, and `in` makes a form"))
    parameters = PLACEHOLDER.findall(tool.endpoint)
    for name, place in tool.places.items():
        if (place == "path") != (name in parameters):
            complaint = 'must be "path" if, and only if, the endpoint has that parameter'
            raise ManifestError(rules.child("in").about(name, complaint))


def _pattern(endpoint: str) -> Pattern | None:
    """None if no request's path could be this endpoint."""
    if not endpoint or re.search(r"[?#\s]|://", endpoint):
        return None
    try:
        return endpoint_pattern(endpoint)
    except BadPath:
        return None


def _has_foreign_parameter(pattern: Pattern) -> bool:
    return any(_FOREIGN_PARAMETER.search(segment) for segment in pattern if segment)


def is_matchable(endpoint: str) -> bool:
    pattern = _pattern(endpoint)
    return pattern is not None and not _has_foreign_parameter(pattern)


def _path(fields: Fields, key: str) -> str:
    """A path that guards something, and so must be one that we can match."""
    path = fields.text(key)
    pattern = _pattern(path)
    if not (path.startswith("/") and pattern) or _has_foreign_parameter(pattern):
        fields.refuse(key, 'a path below the root, such as "/items" or "/items/{id}"')
    return path


def _method(fields: Fields) -> str | None:
    method = fields.text("method").upper()
    if method and method not in METHODS:
        fields.refuse("method", f"one of {', '.join(METHODS)}")
    return method or None


def _read_configure(top: Fields, entries: list[Entry], ignored: list[str]) -> Configure | None:
    """From `configure`, or else one of the older forms: `config_api` or a `role: "config"` tool."""
    found = []
    for key, path_key in (("configure", "endpoint"), ("config_api", "path")):
        section = top.child(key)
        if section.members:
            ignored += section.misspelt((path_key, "method", "optional", "readiness_path"))
            ignored += _misplaced(section.child(_EXTENSION), "a tool's")
            optional = bool(section.get("optional", bool) or section.text("readiness_path"))
            found.append(Configure(_method(section) or "POST", _path(section, path_key), optional))
    if len({endpoint_pattern(configure.path) for configure in found}) > 1:
        raise ManifestError("`configure` and `config_api` name different routes; keep one")
    if found:
        return found[0]
    for entry in entries:
        if entry.tool.role == "config":
            fields = Fields({"endpoint": entry.tool.endpoint}, entry.rules.owner)
            return Configure(entry.tool.method or "POST", _path(fields, "endpoint"))
    return None


def _without_uncollectable_price(
    entry: Entry, configure: Configure | None, ignored: list[str]
) -> Entry:
    tool, pattern = entry.tool, entry.pattern
    if not tool.price or entry.is_mcp_tool:
        return entry
    if pattern is None:
        reason = 'its `endpoint` is not a path such as "/browse"'
    elif _has_foreign_parameter(pattern):
        reason = "a parameter in its `endpoint` must be a whole segment, written {name}"
        reason += ", or {name...} at the end"
    elif len(pattern) > 1 and pattern[0] in _NEVER_PRICED:
        reason = f"routes under /{pattern[0]}/ are always free"
    elif tool.role == "config" or (configure and pattern == endpoint_pattern(configure.path)):
        reason = "configuring an app is always free"
    else:
        return entry
    ignored.append(entry.rules.about("price", f"is not charged: {reason}"))
    return replace(entry, tool=replace(tool, price=None))
