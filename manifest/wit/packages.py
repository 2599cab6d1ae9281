"""Finds the interface or world that a path in WIT source names."""

from dataclasses import dataclass
from pathlib import Path

from tollhouse.manifest.files import read_source
from tollhouse.manifest.wit.syntax import Item, read_items, spelt


@dataclass(frozen=True, slots=True)
class Scope:
    """What short names mean in one file, or in one `package … { … }` block."""

    package: str  # "example:shop@1.0.0"
    aliases: dict[str, str]

    def full_name(self, path: str) -> str:
        path = self.aliases.get(path, path)
        name, at, version = self.package.partition("@")
        short = path.removeprefix(f"{name}/")
        return path if "/" in short or "@" in short else f"{name}/{short}{at}{version}"


@dataclass(frozen=True, slots=True)
class Definition:
    item: Item
    scope: Scope


class Packages:
    """One package, those nested in its files, and those in its `deps` folder."""

    def __init__(self, path: Path) -> None:
        self.interfaces: dict[str, Definition] = {}  # by full name
        self.worlds: dict[str, Definition] = {}
        for dependency in sorted(path.glob("deps/*")):
            if dependency.is_dir() or dependency.suffix.lower() == ".wit":
                self._add(_read_files(dependency))
        files = _read_files(path)
        self.own_items = [item for items in files for item in items]
        self.own_worlds = self._add(files)

    def _add(self, files: list[list[Item]]) -> dict[str, str]:
        """Returns the full names of the package's worlds, by their short ones."""
        declarations = [item for items in files for item in items if item.words[:1] == ["package"]]
        for nested in (item for item in declarations if item.members):
            self._define(spelt(nested.words[1:]), nested.members)
        package = next((spelt(item.words[1:]) for item in declarations if not item.members), "")
        worlds: dict[str, str] = {}
        for items in files:
            worlds |= self._define(package, items)
        return worlds

    def _define(self, package: str, items: list[Item]) -> dict[str, str]:
        scope, worlds = Scope(package, {}), {}
        for item in items:
            match item.words:
                case ["use", *path, "as", alias]:
                    scope.aliases[spelt([alias])] = spelt(path)
                case ["use", *path]:
                    scope.aliases[spelt(path).rpartition("/")[2].partition("@")[0]] = spelt(path)
                case ["interface", name]:
                    self.interfaces[scope.full_name(spelt([name]))] = Definition(item, scope)
                case ["world", name]:
                    worlds[spelt([name])] = full_name = scope.full_name(spelt([name]))
                    self.worlds[full_name] = Definition(item, scope)
        return worlds


def _read_files(path: Path) -> list[list[Item]]:
    files = sorted(path.glob("*.[wW][iI][tT]")) if path.is_dir() else [path]
    return [read_items(read_source(file), str(file)) for file in files]
