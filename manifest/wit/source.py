"""Collects the annotations in WIT source.

This is no full WIT parser: types come from the compiled component. It follows only the nesting of
packages, worlds, interfaces and functions, and refuses any annotation that it cannot attach.
"""

import json
import re
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.fields import parse_json
from tollhouse.manifest.model import Manifest
from tollhouse.manifest.wit.packages import Packages, Scope
from tollhouse.manifest.wit.rules import CONFIG_API, DEFAULT, Annotations, described_keys, is_rule
from tollhouse.manifest.wit.syntax import Item, Line, spelt
from tollhouse.manifest.wit.types import Function

MAX_INCLUDES = 1000

_ANNOTATIONS = ("auth", "price", "default-auth", "default-price", CONFIG_API)
_ANNOTATION = re.compile(r"@\s*([A-Za-z_-]+)\s*(.*)")
_BURIED = re.compile(
    r"@(default-)?(price\s*\{|auth\s+(public|authenticated|owner|role\s*\())|@config-api\b",
    re.IGNORECASE,
)


@dataclass(slots=True)
class World:
    """What one world exports, under the names that its component will use."""

    functions: dict[str, list[str]] = field(default_factory=dict)  # with their parameters
    foreign: list[str] = field(default_factory=list)  # interfaces whose source is not at hand
    includes_foreign: bool = False  # likewise a world, which may export anything
    unstable: set[str] = field(default_factory=set)  # functions that a build may leave out
    sources: dict[str, Item | Line] = field(default_factory=dict)  # of each function and rule
    docs: dict[str, str] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)  # "file:line" of each key and function

    def preview(self, app: str) -> Manifest:
        """What will be enforced, as far as can be told without the component and its types."""
        functions: list[Function] = [
            {
                "name": name,
                "params": [{"name": each, "type": {"kind": "string"}} for each in parameters],
                "results": [],
            }
            for name, parameters in self.functions.items()
        ]
        return Annotations(self.docs, functions, self.places).manifest(app)

    def docs_for(self, functions: list[Function], uncallable: list[str]) -> dict[str, str]:
        """The annotations for a component with these exports, which must be the world's."""
        built = {f["name"]: [parameter["name"] for parameter in f["params"]] for f in functions}
        absent = self.unstable - {*built, *uncallable}
        for name, parameters in self.functions.items():
            if name not in uncallable and name not in absent and built.get(name) != parameters:
                complaint = "has other parameters for" if name in built else "does not export"
                raise ManifestError(f"{self.places[name]}: the component {complaint} {name}")
        for name in built:
            foreign = self.includes_foreign or name.rpartition("/")[0] in self.foreign
            if name not in self.functions and not foreign:
                raise ManifestError(f"the component exports {name}, but the world does not")
        # What cannot be called needs no description. A rule on it stays, and is refused.
        known = described_keys(functions)
        return {
            key: text
            for key, text in self.docs.items()
            if key in known or (is_rule(key) and key.partition(":")[2] not in absent)
        }


@dataclass(frozen=True, slots=True)
class _Included:
    """A world, as the chain of `include`s that leads to it has left it."""

    name: str
    renames: dict[str, str]
    unstable: bool

    def renamed(self, word: str) -> str:
        name = spelt([word])
        return self.renames.get(name, name)

    def including(self, item: Item, scope: Scope) -> "_Included":
        path = item.words[1:-1] if item.words[-1] == "with" else item.words[1:]
        pairs = (member.words for member in item.members if member.words)
        renames = self.renames | {spelt(pair[:1]): self.renamed(pair[-1]) for pair in pairs}
        return _Included(scope.full_name(spelt(path)), renames, self.unstable or item.unstable)


def read_world(path: Path, name: str | None = None) -> World:
    """`path` is a WIT file, or a folder that holds one package."""
    packages = Packages(path)
    collector = _Collector(packages)
    worlds = {short: collector.collect(full) for short, full in packages.own_worlds.items()}
    collector.check_all_attached(packages.own_items)
    if name is None and len(worlds) == 1:
        return worlds.popitem()[1]
    if not worlds:
        raise ManifestError(f"{path}: there is no world")
    if name not in worlds:
        raise ManifestError(f"{path}: choose a world with --world: {', '.join(worlds)}")
    return worlds[name]


def _annotation(line: Line) -> tuple[str, str] | None:
    """The name and argument of an annotation; None for ordinary text."""
    found = _ANNOTATION.fullmatch(line.text)
    if found and found[1] in _ANNOTATIONS and line.documents:
        return found[1], found[2]
    if line.documents:
        word = found[1].lower() if found else ""
        if word != "author" and (close := get_close_matches(word, _ANNOTATIONS, 1, 0.75)):
            raise ManifestError(f"{line.place}: unknown annotation; did you mean @{close[0]}?")
        if _BURIED.search(line.text):
            raise ManifestError(f"{line.place}: an annotation needs a /// line of its own")
    elif _BURIED.search(line.text):
        raise ManifestError(f"{line.place}: an annotation counts only after three slashes, ///")
    return None


class _Collector:
    def __init__(self, packages: Packages) -> None:
        self._packages = packages
        self._attached: set[Line] = set()

    def collect(self, name: str) -> World:
        world = World()
        included = [_Included(name, {}, unstable=False)]
        for each in included:
            if len(included) > MAX_INCLUDES:
                raise ManifestError(f"{quoted(name)} includes more than {MAX_INCLUDES} worlds")
            if definition := self._packages.worlds.get(each.name):
                self._defaults(world, definition.item)
                for item in definition.item.members:
                    self._defaults(world, item)
                    if item.words[:1] == ["export"]:
                        self._export(world, item, definition.scope, each)
                    elif item.words[:1] == ["include"]:
                        further = each.including(item, definition.scope)
                        included += [] if further in included else [further]
            else:
                world.includes_foreign = True
        return world

    def check_all_attached(self, items: list[Item]) -> None:
        for item in items:
            for line in item.comments:
                if line not in self._attached and (found := _annotation(line)):
                    place = "in a world" if "default" in found[0] else "on an exported function"
                    raise ManifestError(f"{line.place}: @{found[0]} belongs {place}")
            self.check_all_attached(item.members + item.parameters)

    def _export(self, world: World, item: Item, scope: Scope, included: _Included) -> None:
        unstable = item.unstable or included.unstable
        match item.words[1:]:
            case [name, ":", "func" | "async", *_]:
                self._function(world, included.renamed(name), item, unstable)
            case [name, ":", "interface"]:
                self._interface(world, included.renamed(name), item, unstable)
            case [name, ":", *path] if ":" in path or "/" not in path:  # under a name of its own
                self._named(world, included.renamed(name), scope.full_name(spelt(path)), unstable)
            case path:
                name = scope.full_name(spelt(path))
                self._named(world, name, name, unstable)

    def _named(self, world: World, name: str, interface: str, unstable: bool) -> None:
        if definition := self._packages.interfaces.get(interface):
            self._interface(world, name, definition.item, unstable or definition.item.unstable)
        else:
            world.foreign.append(name)

    def _interface(self, world: World, name: str, interface: Item, unstable: bool) -> None:
        starts = ([":", "func"], [":", "async"])
        if functions := [item for item in interface.members if item.words[1:3] in starts]:
            self._describe(world, name, interface)
        for item in functions:
            function = f"{name}/{spelt(item.words[:1])}"
            self._function(world, function, item, unstable or item.unstable)

    def _function(self, world: World, name: str, item: Item, unstable: bool) -> None:
        if world.sources.setdefault(name, item) is not item:  # two worlds may export the same one
            raise ManifestError(f"{item.place}: {quoted(name)} is exported twice")
        if unstable:
            world.unstable.add(name)
        parameters = {spelt(each.words[:1]): each for each in item.parameters if each.words}
        world.functions[name] = list(parameters)
        self._describe(world, name, item)
        for short, parameter in parameters.items():
            self._describe(world, f"{name}.{short}", parameter)
        for line in item.comments:
            match _annotation(line):
                case ("auth" | "price" as kind, rule):
                    self._attach(world, f"{kind}:{name}", rule, line)
                case ("config-api", ""):
                    self._attach(world, CONFIG_API, name, line)
                case ("config-api", _):
                    raise ManifestError(f"{line.place}: @config-api takes nothing after it")

    def _defaults(self, world: World, item: Item) -> None:
        for line in item.comments:
            match _annotation(line):
                case ("default-auth" | "default-price" as kind, rule):
                    self._attach(world, f"{kind.removeprefix('default-')}:{DEFAULT}", rule, line)

    def _describe(self, world: World, key: str, item: Item) -> None:
        world.places[key] = item.place
        lines = [line.text for line in item.comments if line.documents and not _annotation(line)]
        if description := "\n".join(lines).strip():
            world.docs[key] = description

    def _attach(self, world: World, key: str, value: str, line: Line) -> None:
        if world.sources.setdefault(key, line) is not line:
            raise ManifestError(f"{line.place}: this repeats the annotation at {world.places[key]}")
        if key.startswith("price:"):
            try:
                value = json.dumps(parse_json(value), ensure_ascii=False, separators=(",", ":"))
            except (ValueError, ManifestError) as error:
                wanted = 'one line of JSON, such as {"credits": 5000}'
                raise ManifestError(f"{line.place}: a price is {wanted}: {error}") from None
        world.docs[key], world.places[key] = value, line.place
        self._attached.add(line)
