"""Links a guest. Toolchains import more than it uses, so what we withhold traps only if called.

wasmtime's own `define_unknown_imports_as_traps` will not do: it also takes for unknown any WASI
interface of another patch version than its own.
"""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

from wasmtime import Engine, WasmtimeError
from wasmtime import component as wit

_PROVIDED = re.compile(r"wasi:(cli|clocks|filesystem|io|random|sockets)/[a-z-]+@0\.2\.\d+")


def linker_for(engine: Engine, component: wit.Component) -> wit.Linker:
    linker = wit.Linker(engine)
    if imports := component.type.imports(engine):
        linker.add_wasip2()
        provided = {name: imports.pop(name) for name in list(imports) if _PROVIDED.fullmatch(name)}
        with linker.root() as root:
            _withhold(engine, root, "", imports, list(_resources(engine, provided)))
    return linker


def _resources(engine: Engine, imports: Mapping[str, Any]) -> Iterator[wit.ResourceType]:
    for member in imports.values():
        if isinstance(item := member.ty, wit.ResourceType):
            yield item
        elif isinstance(item, wit.ComponentInstanceType):
            yield from _resources(engine, item.exports(engine))


def _withhold(
    engine: Engine,
    parent: wit.LinkerInstance,
    prefix: str,
    imports: Mapping[str, Any],
    defined: list[wit.ResourceType],
) -> None:
    for name, member in imports.items():
        item, trap = member.ty, partial(_trap, prefix + name)
        if isinstance(item, wit.FuncType):
            parent.add_func(name, trap)
        elif isinstance(item, wit.ComponentInstanceType):
            with parent.add_instance(name) as instance:
                _withhold(engine, instance, f"{prefix}{name}/", item.exports(engine), defined)
        # A resource that one interface takes from another must stay the same type.
        elif isinstance(item, wit.ResourceType) and item not in defined:
            parent.add_resource(name, wit.ResourceType.host(len(defined)), trap)
            defined.append(item)


def _trap(name: str, *_arguments: object) -> NoReturn:
    raise WasmtimeError(f"it called {name}, which Wasm apps are not given")
