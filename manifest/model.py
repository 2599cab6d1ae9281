"""An app's declaration, as it is enforced."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tollhouse.manifest.errors import quoted
from tollhouse.manifest.mcp_paths import may_reach, tool_named_by
from tollhouse.manifest.overrides import has_override
from tollhouse.manifest.patterns import Pattern, Patterns, endpoint_pattern
from tollhouse.manifest.price import Price
from tollhouse.manifest.routes import RESERVED, AmbiguousKey, BadPath, key_readings, key_segments
from tollhouse.manifest.surfaces import Surfaces
from tollhouse.manifest.when import Unclear, check_envelope, values_at


@dataclass(frozen=True, slots=True)
class Access:
    kind: Literal["authenticated", "owner", "role"]
    roles: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """Who is admitted, as a refusal says it."""
        if self.kind == "role":
            return f"one of the roles {', '.join(self.roles)}"
        return "the app owner or admin" if self.kind == "owner" else "a signed-in caller"

    @property
    def rule(self) -> str:
        """The rule as an author writes it."""
        return f"role({', '.join(self.roles)})" if self.kind == "role" else self.kind


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    endpoint: str  # "" if the tool has none that a request could reach
    method: str | None = None
    description: str = ""
    input_schema: Mapping[str, Any] | None = field(default=None, hash=False)
    role: str = ""
    price: Price | None = None  # None unless it is enforced and above zero
    access: Access | None = None  # None: public
    title: str = ""
    # The strings in a request's body, by pointer, that tell it from the others on its route.
    when: Mapping[str, str | None] = field(default_factory=dict, hash=False)
    # The price is another tool's, on the same route. Fees name the tool that declared it.
    shares_price: bool = field(default=False, compare=False)
    places: Mapping[str, str] = field(default_factory=dict, hash=False)  # its `in`

    @property
    def sends_form(self) -> bool:
        return any(place in ("form", "file") for place in self.places.values())


def dearest_of(tools: Iterable[Tool | None]) -> Tool | None:
    priced = (tool for tool in tools if tool and tool.price)
    return max(priced, key=lambda tool: tool.price.most if tool.price else 0, default=None)


@dataclass(frozen=True, slots=True)
class Configure:
    method: str
    path: str
    optional: bool = False
    _patterns: Patterns[bool] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_patterns", Patterns([(endpoint_pattern(self.path), True)]))

    def matches(self, key: str) -> bool:
        """Whether a route key reaches the configure path, by whatever method."""
        return any(self._patterns.reached_by(reading) for reading in key_readings(key))


@dataclass(frozen=True, slots=True)
class Route:
    declared: bool
    priced: Tool | None = None
    guarded: Tool | None = None
    # The tools that a method or a `when` tells apart. Until one is chosen, `priced` is the dearest.
    choices: tuple[Tool, ...] = ()
    methods: Mapping[str, "Route"] = field(default_factory=dict, hash=False)

    def needs_choice(self, method: str) -> bool:
        return method in self.methods or (bool(self.choices) and method not in ("HEAD", "OPTIONS"))

    def needs_body(self, method: str) -> bool:
        """Whether the choice does. Frameworks look for an override in the body of a POST alone."""
        own = self.methods.get(method) if self.methods else self
        if own is None:
            return False
        return bool(own.choices) or (method == "POST" and not self._is_covered_by(own.priced))

    def chosen(
        self,
        method: str,
        target: str,
        header_names: Iterable[bytes],
        content_type: str,
        body: bytes,
    ) -> "Route":
        """`body` is empty unless it is needed. Raises Unclear."""
        own = self.methods.get(method) if self.methods else self
        if own and not (self.methods and has_override(header_names, target, body)):
            return own._named_by(content_type, target, body) if own.choices else own
        if not self._is_covered_by(self.priced):
            raise Unclear(
                f"the method must be one of {', '.join(self.methods)}, with no override, "
                "since none of their prices is always the dearest"
            )
        return Route(True, self.priced, self.guarded)

    def _is_covered_by(self, tool: Tool | None) -> bool:
        """Whether a call at that tool's price pays enough, whichever of them the app runs."""
        prices = (choice.price for choice in self.choices if choice.price)
        return all(tool and tool.price and tool.price.covers(price) for price in prices)

    def _named_by(self, content_type: str, target: str, body: bytes) -> "Route":
        pointers = self.choices[0].when
        try:
            check_envelope(pointers, content_type, target)
            found = values_at(pointers, body)
            for tool in self.choices:
                if tuple(tool.when.values()) == found:
                    return Route(True, tool if tool.price else None, self.guarded)
            raise Unclear("it names none of them")
        except Unclear as error:
            listed = self.choices[:_MOST_LISTED]
            values = ", ".join(" and ".join(map(quoted, tool.when.values())) for tool in listed)
            values += ", …" if len(listed) < len(self.choices) else ""
            wanted = f"{' and '.join(pointers)} in the request's body must be one of {values}"
            raise Unclear(f"{wanted}, but {error}") from None

    def price_for(self, method: str) -> Price | None:
        """What a call may be charged. The gate answers HEAD and OPTIONS itself, for nothing."""
        tool = self.priced
        return tool.price if tool and method != "HEAD" and method != "OPTIONS" else None


@dataclass(frozen=True, slots=True)
class Manifest:
    tools: tuple[Tool, ...] = ()
    configure: Configure | None = None
    surfaces: Surfaces = field(default_factory=Surfaces)
    deny_undeclared: bool = False
    ignored: tuple[str, ...] = ()  # what the author declared and we do not enforce, and why
    status_paths: tuple[str, ...] = ()  # declared beside `configure`, though they are no tools
    mcp: str | None = None  # the path of the MCP server whose tools are those with no endpoint
    env: tuple[str, ...] = ()  # the variables that a load may set
    _patterns: Patterns[Route] = field(init=False, repr=False, compare=False)
    _literal: dict[str, Route] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        paths = (*self.status_paths, *([self.configure.path] if self.configure else ()))
        sharing: dict[Pattern, list[Tool]] = {endpoint_pattern(path): [] for path in paths}
        for tool in sorted(self.tools, key=lambda tool: tool.shares_price):
            if tool.endpoint:
                sharing.setdefault(endpoint_pattern(tool.endpoint), []).append(tool)
        routes = {pattern: _shared_route(tools) for pattern, tools in sharing.items()}
        literal = {"/" + "/".join(filter(None, p)): r for p, r in routes.items() if all(p)}
        object.__setattr__(self, "_patterns", Patterns(routes.items()))
        object.__setattr__(self, "_literal", literal)

    def route(self, key: str) -> Route:
        """What applies to the value that `route_key` returned.

        Raises BadPath if the path could reach two routes whose rules cannot both be applied.
        """
        if key.startswith(RESERVED):  # though a priced /{a}/{b} would match it
            return _UNDECLARED
        if self.mcp and may_reach(self.mcp, key):  # though another tool's /{a} would match it
            if isinstance(key, AmbiguousKey):
                raise BadPath("the path can be read as that of the app's MCP server")
            return _UNDECLARED
        if not isinstance(key, AmbiguousKey):
            return self._literal.get(key) or self._search(key_segments(key))
        routes = [self._search(reading) for reading in sorted(key.readings)]
        prices = {route.priced.price for route in routes if route.priced}
        if len(prices) > 1:
            raise BadPath("the path can be read as two routes with different prices")
        always_paid = any(r.priced and all(tool.price for tool in r.choices) for r in routes)
        return _strictest(routes, always_paid or all(route.declared for route in routes))

    def mcp_route(self, tool: Tool) -> Route | None:
        """The rules of a tool of the app's own MCP server. None for any other tool."""
        return _route_of(tool) if self.mcp and not tool.endpoint else None

    def mcp_route_at(self, path: str) -> Route | None:
        """Likewise, of the tool whose plain path this is."""
        if self.mcp and (name := tool_named_by(path)):
            named = (tool for tool in self.tools if tool.name == name)
            return next(filter(None, map(self.mcp_route, named)), None)
        return None

    def _search(self, segments: tuple[str, ...]) -> Route:
        routes = self._patterns.reached_by(segments)
        if len(routes) > 1:
            route = _strictest(routes, True)
            due = route.priced and route.priced.price
            for price in (each.priced.price for each in routes if each.priced):
                # A metered price can come to less than a flat one below its maximum.
                if due and price and due.depends_on_answer and not due.covers(price):
                    raise BadPath("the path can be read as two routes with different prices")
            return route
        return routes[0] if routes else _OPEN if self.surfaces.declares(segments) else _UNDECLARED


_MOST_LISTED = 20  # of a route's choices, in a refusal
_OPEN = Route(True)
_UNDECLARED = Route(False)


def _route_of(tool: Tool) -> Route:
    return Route(True, tool if tool.price else None, tool if tool.access else None)


def _shared_route(tools: Sequence[Tool]) -> Route:
    told_by_body = tuple(tool for tool in tools if tool.when)
    route = replace(_strictest(list(map(_route_of, tools)), True), choices=told_by_body)
    by_method: dict[str, list[Tool]] = {}
    for tool in tools:
        by_method.setdefault(tool.method or "POST", []).append(tool)
    if told_by_body:
        told_by_method = len(by_method) > 1 and all(tool.method for tool in tools)
    else:
        stated = {tool.method or "POST" for tool in tools if not tool.shares_price}
        told_by_method = route.priced is not None and len(stated) > 1
    if not told_by_method:
        return route
    methods = {method: _shared_route(group) for method, group in by_method.items()}
    return replace(route, choices=tuple(tools), methods=methods)


def _strictest(routes: Sequence[Route], declared: bool) -> Route:
    guarded = [route.guarded for route in routes if route.guarded]
    # Whoever passes an owner or role rule is also signed in.
    narrow = [tool for tool in guarded if tool.access != Access("authenticated")]
    if len({tool.access for tool in narrow}) > 1:
        raise BadPath("the path can be read as two routes with different access rules")
    rules = declared, dearest_of(r.priced for r in routes), next(iter(narrow or guarded), None)
    if methods := dict.fromkeys(method for route in routes for method in route.methods):
        tools = tuple(tool for r in routes for tool in r.choices or (r.priced,) if tool)
        each = {m: _strictest([_under(m, route) for route in routes], declared) for m in methods}
        return Route(*rules, tools, each)
    choices = next((route.choices for route in routes if route.choices), ())
    if choices and any(r.choices is not choices for r in routes if r.priced or r.choices):
        raise BadPath("the path can be read as two routes with different prices")
    return Route(*rules, choices)


def _under(method: str, route: Route) -> Route:
    if not route.methods:
        return route
    return route.methods.get(method) or Route(route.declared, route.priced, route.guarded)
