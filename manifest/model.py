"""An app's declaration, as it is enforced."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tollhouse.manifest.patterns import Pattern, Patterns, endpoint_pattern
from tollhouse.manifest.routes import RESERVED, AmbiguousKey, BadPath, key_readings, key_segments
from tollhouse.manifest.surfaces import Surfaces


@dataclass(frozen=True, slots=True)
class Price:
    credits: int
    free_for_wallet: bool = False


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
    # The price is another tool's, on the same route. Fees name the tool that declared it.
    shares_price: bool = field(default=False, compare=False)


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
    _patterns: Patterns[Route] = field(init=False, repr=False, compare=False)
    _literal: dict[str, Route] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        paths = (*self.status_paths, *([self.configure.path] if self.configure else ()))
        sharing: dict[Pattern, list[Route]] = {endpoint_pattern(path): [] for path in paths}
        for tool in sorted(self.tools, key=lambda tool: tool.shares_price):
            if tool.endpoint:
                route = Route(True, tool if tool.price else None, tool if tool.access else None)
                sharing.setdefault(endpoint_pattern(tool.endpoint), []).append(route)
        routes = {pattern: _strictest(found, True) for pattern, found in sharing.items()}
        literal = {"/" + "/".join(filter(None, p)): r for p, r in routes.items() if all(p)}
        object.__setattr__(self, "_patterns", Patterns(routes.items()))
        object.__setattr__(self, "_literal", literal)

    def route(self, key: str) -> Route:
        """What applies to the value that `route_key` returned.

        Raises BadPath if the path could reach two routes whose rules cannot both be applied.
        """
        if key.startswith(RESERVED):  # though a priced /{a}/{b} would match it
            return _UNDECLARED
        if not isinstance(key, AmbiguousKey):
            return self._literal.get(key) or self._search(key_segments(key))
        routes = [self._search(reading) for reading in sorted(key.readings)]
        prices = {route.priced.price for route in routes if route.priced}
        if len(prices) > 1:
            raise BadPath("the path can be read as two routes with different prices")
        return _strictest(routes, bool(prices) or all(route.declared for route in routes))

    def _search(self, segments: tuple[str, ...]) -> Route:
        routes = self._patterns.reached_by(segments)
        if len(routes) > 1:
            return _strictest(routes, True)
        return routes[0] if routes else _OPEN if self.surfaces.declares(segments) else _UNDECLARED


_OPEN = Route(True)
_UNDECLARED = Route(False)


def _strictest(routes: Sequence[Route], declared: bool) -> Route:
    priced = [route.priced for route in routes if route.priced]
    guarded = [route.guarded for route in routes if route.guarded]
    # Whoever passes an owner or role rule is also signed in.
    narrow = [tool for tool in guarded if tool.access != Access("authenticated")]
    if len({tool.access for tool in narrow}) > 1:
        raise BadPath("the path can be read as two routes with different access rules")
    dearest = max(priced, key=lambda tool: tool.price.credits if tool.price else 0, default=None)
    return Route(declared, dearest, next(iter(narrow or guarded), None))
