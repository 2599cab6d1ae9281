"""Collects the annotations in WIT source.

This is no full WIT parser: types come from the compiled component. It follows only the nesting of
packages, worlds, interfaces and functions, and refuses any annotation that it cannot attach.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from tollhouse.manifest.errors import ManifestError, quoted
from tollhouse.manifest.fields import parse_json
from tollhouse.manifest.files import read_source
from tollhouse.manifest.model import Manifest
from tollhouse.manifest.wit.rules import CONFIG_API, DEFAULT, Annotations, described_keys, is_rule
from tollhouse.manifest.wit.syntax import Item, Line, read_items
from tollhouse.manifest.wit.types import Function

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
    foreign: list[str] = field(default_factory=list)  # interfaces that other packages define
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
        for name, parameters in self.functions.items():
            if name not in uncallable and built.get(name) != parameters:
                complaint = "has other parameters for" if name in built else "does not export"
                raise ManifestError(f"{self.places[name]}: the component {complaint} {name}")
        for name in built:
            if name not in self.functions and name.rpartition("/")[0] not in self.foreign:
                raise ManifestError(f"the component exports {name}, but the world does not")
        # What cannot be called needs no description. A rule on it stays, and is refused.
        known = described_keys(functions)
        return {key: text for key, text in self.docs.items() if key in known or is_rule(key)}


def read_world(path: Path, name: str | None = None) -> World:
    """`path` is a WIT file, or a folder that holds one package."""
    files = sorted(path.glob("*.[wW][iI][tT]")) if path.is_dir() else [path]
    items = [item for file in files for item in read_items(read_source(file), str(file))]
    package = _Package(items)
    worlds = {world: package.collect(world) for world in package.worlds}
    package.check_all_attached(items)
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


class _Package:
    def __init__(self, items: list[Item]) -> None:
        self.worlds = {item.words[1]: item for item in items if item.defines("world")}
        self._interfaces = {item.words[1]: item for item in items if item.defines("interface")}
        names = ("".join(item.words[1:]) for item in items if item.words[:1] == ["package"])
        self._name, at, version = next(names, "").partition("@")
        self._version = at + version
        self._attached: set[Line] = set()

    def collect(self, name: str) -> World:
        world = World()
        for item in self._members(name):
            self._defaults(world, item)
            match item.words:
                case ["export", _, ":", "interface"]:
                    self._interface(world, item.words[1], item)
                case ["export", function, ":", "func" | "async", *_]:
                    self._function(world, function, item)
                case ["export", *path]:
                    self._exported(world, "".join(path))
        return world

    def check_all_attached(self, items: list[Item]) -> None:
        for item in items:
            for line in item.comments:
                if line not in self._attached and (found := _annotation(line)):
                    place = "in a world" if "default" in found[0] else "on an exported function"
                    raise ManifestError(f"{line.place}: @{found[0]} belongs {place}")
            self.check_all_attached(item.members + item.parameters)

    def _members(self, name: str) -> Iterator[Item]:
        """The world itself, its items, and those of the worlds that it includes."""
        names = [name]
        for each in names:
            yield self.worlds[each]
            for item in self.worlds[each].members:
                yield item
                match item.words:
                    case ["include", included] if included in self.worlds and included not in names:
                        names.append(included)

    def _exported(self, world: World, path: str) -> None:
        local = path.removeprefix(f"{self._name}/").removesuffix(self._version)
        if local in self._interfaces:
            self._interface(world, f"{self._name}/{local}{self._version}", self._interfaces[local])
        else:
            world.foreign.append(path)

    def _interface(self, world: World, name: str, interface: Item) -> None:
        starts = ([":", "func"], [":", "async"])
        if functions := [item for item in interface.members if item.words[1:3] in starts]:
            self._describe(world, name, interface)
        for item in functions:
            self._function(world, f"{name}/{item.words[0]}", item)

    def _function(self, world: World, name: str, item: Item) -> None:
        if name in world.functions:
            raise ManifestError(f"{item.place}: {quoted(name)} is exported twice")
        parameters = [parameter for parameter in item.parameters if parameter.words]
        world.functions[name] = [parameter.words[0] for parameter in parameters]
        self._describe(world, name, item)
        for parameter in parameters:
            self._describe(world, f"{name}.{parameter.words[0]}", parameter)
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
        if key in world.docs:
            raise ManifestError(f"{line.place}: this repeats the annotation at {world.places[key]}")
        if key.startswith("price:"):
            try:
                value = json.dumps(parse_json(value), ensure_ascii=False, separators=(",", ":"))
            except (ValueError, ManifestError) as error:
                wanted = 'one line of JSON, such as {"credits": 5000}'
                raise ManifestError(f"{line.place}: a price is {wanted}: {error}") from None
        world.docs[key], world.places[key] = value, line.place
        self._attached.add(line)
