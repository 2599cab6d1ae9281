"""A child process: reads a component, and writes a line about it and then its native code.

Compiling can take minutes and gigabytes. In a process, it can be cancelled and gives all that back.
"""

import hashlib
import sys
from collections.abc import Iterator

import msgspec
from wasmtime import Engine, WasmtimeError
from wasmtime import component as wit

from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.wit.types import INTEGER_RANGES, Function, Parameter, WitType
from tollhouse.sandbox.engine import become_child, causes, new_engine
from tollhouse.sandbox.messages import Compiled, Exports

# Types can share their parts, so a few bytes can spell out a vast one.
MAX_TYPE_PARTS = 50_000

_PRIMITIVES = {*INTEGER_RANGES, "bool", "f32", "f64", "char", "string"}
_TOOLCHAIN_EXPORT = "exports"  # componentize-py's own start-up hook


class _NoJsonForm(Exception):
    """A resource, a future or a stream."""


def compile_component(engine: Engine, content: bytes) -> tuple[wit.Component, Exports]:
    try:
        component = wit.Component(engine, content)
    except WasmtimeError as error:
        raise ManifestError(f"the component is not valid: {': '.join(causes(error))}") from None
    types = _Types()
    exports = Exports([], [], bool(component.type.imports(engine)))
    for name, signature in _functions(engine, component.type):
        try:
            exports.functions.append(types.function(name, signature))
        except _NoJsonForm:
            exports.uncallable.append(name)
    return component, exports


def _functions(engine: Engine, component: wit.ComponentType) -> Iterator[tuple[str, wit.FuncType]]:
    for name, export in component.exports(engine).items():
        item = export.ty
        if isinstance(item, wit.FuncType):
            yield name, item
        elif isinstance(item, wit.ComponentInstanceType) and name != _TOOLCHAIN_EXPORT:
            for inner, member in item.exports(engine).items():
                if isinstance(signature := member.ty, wit.FuncType):
                    yield f"{name}/{inner}", signature


class _Types:
    def __init__(self) -> None:
        self._parts = 0

    def function(self, name: str, signature: wit.FuncType) -> Function:
        if "[" in name:  # a resource's method or constructor
            raise _NoJsonForm
        result = signature.result
        results = self._named([] if result is None else [("ret0", result)])
        return {"name": name, "params": self._named(signature.params), "results": results}

    def _named(self, members: list[tuple[str, wit.ValType]]) -> list[Parameter]:
        return [{"name": name, "type": self._type(member)} for name, member in members]

    def _type(self, found: wit.ValType) -> WitType:
        self._parts += 1
        if self._parts > MAX_TYPE_PARTS:
            raise ManifestError(f"the exported types have more than {MAX_TYPE_PARTS} parts")
        match found:
            case wit.ListType():
                return {"kind": "list", "element": self._type(found.element)}
            case wit.OptionType():
                return {"kind": "option", "inner": self._type(found.payload)}
            case wit.TupleType():
                return {"kind": "tuple", "elements": list(map(self._type, found.elements))}
            case wit.RecordType():
                return {"kind": "record", "fields": self._named(found.fields)}
            case wit.EnumType():
                return {"kind": "enum", "names": found.names}
            case wit.FlagsType():
                return {"kind": "flags", "names": found.names}
            case wit.VariantType():
                cases = [{"name": name, "type": t and self._type(t)} for name, t in found.cases]
                return {"kind": "variant", "cases": cases}
            case wit.ResultType():
                arms = {"ok": found.ok, "err": found.err}
                return {"kind": "result", **{arm: self._type(t) for arm, t in arms.items() if t}}
        if (kind := type(found).__name__.lower()) not in _PRIMITIVES:
            raise _NoJsonForm
        return {"kind": kind}


def main() -> None:
    become_child()
    try:
        component, exports = compile_component(new_engine(), sys.stdin.buffer.read())
    except ManifestError as error:
        sys.exit(str(error))
    native = component.serialize()
    compiled = Compiled(exports, hashlib.sha256(native).hexdigest())
    sys.stdout.buffer.writelines([msgspec.json.encode(compiled), b"\n", native])


if __name__ == "__main__":
    main()
