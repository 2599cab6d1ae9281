"""Maps JSON to the values of wasmtime's C API, and back.

The Python binding's own conversion wraps integers, takes `true` for 1, drops the tag of a result
whose arms differ in type (so that a failure would be charged), and spends microseconds on each
byte of a list. So we fill and read its C structures ourselves, with its version pinned.
"""

import ctypes
import re
from array import array
from typing import Any, NoReturn

from wasmtime import _ffi

from tollhouse.manifest.errors import quoted
from tollhouse.manifest.wit.types import INTEGER_RANGES, Parameter, WitType, cases_of

ffi: Any = _ffi  # its annotations do not describe what ctypes accepts and returns
Value = ffi.wasmtime_component_val_t

# Each value, each byte of a list too, takes about 80 bytes on its way into the guest.
MAX_VALUES = 2 * 1024 * 1024

_F32_MAX = 3.4028235677973366e38  # from here on, a float rounds to infinity
_F64_MAX = 1.7976931348623157e308
_ARRAY_CODES = dict(zip((*INTEGER_RANGES, "f32", "f64"), "BHIQbhiqfd", strict=True))
_TAGS: dict[str, int] = {
    name.removeprefix("WASMTIME_COMPONENT_").lower(): tag.value
    for name, tag in vars(ffi).items()
    if re.fullmatch(r"WASMTIME_COMPONENT_[A-Z0-9]+", name)
}
_KINDS = {tag: kind for kind, tag in _TAGS.items()}
_SIZE = ctypes.sizeof(Value)


class BadArgument(Exception):
    """The caller's JSON does not fit the function's type."""

    def __init__(self, complaint: str) -> None:
        self.complaint = complaint
        self.path = ""

    def __str__(self) -> str:
        return f"`{self.path.removeprefix('.')}` {self.complaint}"


def _refuse(wanted: str, given: object) -> NoReturn:
    # The value itself stays out of the message: it may be private, and large.
    raise BadArgument(f"must be {wanted}" + (", and is missing" if given is None else ""))


def _numbers(values: Any, code: str) -> memoryview:
    """The payloads of an array of values that all hold one kind of number."""
    view = memoryview(values).cast("B").cast(code)  # type: ignore[call-overload]
    return view[Value.of.offset // view.itemsize :: _SIZE // view.itemsize]  # type: ignore[no-any-return]


class Arguments:
    """The C form of one call's arguments. Python owns all its memory; wasmtime only reads it."""

    def __init__(self, params: list[Parameter], given: dict[str, Any]) -> None:
        self._held: list[Any] = []
        self._count = 0
        self.values = self._allocate(Value, len(params))
        for slot, param in zip(self.values, params, strict=True):
            self._member(slot, param["type"], given.get(param["name"]), param["name"])

    def _allocate(self, element: Any, length: int) -> Any:
        self._count += length
        if self._count > MAX_VALUES:
            raise BadArgument(f"takes the call past {MAX_VALUES} values; send bulk as a string")
        self._held.append(values := (element * length)())
        return values

    def _member(self, slot: Any, wit: WitType, given: Any, step: str | int) -> None:
        try:
            self._fill(slot, wit, given)
        except BadArgument as error:
            error.path = (f"[{step}]" if isinstance(step, int) else f".{step}") + error.path
            raise

    def _fill(self, slot: Any, wit: WitType, given: Any) -> None:
        kind, of = wit["kind"], slot.of
        slot.kind = _TAGS[kind]
        match kind:
            case "string":
                self._text(of.string, given if type(given) is str else _refuse("a string", given))
            case "bool":
                of.boolean = given if type(given) is bool else _refuse("true or false", given)
            case "char":
                if type(given) is not str or len(given) != 1:
                    _refuse("a string of one character", given)
                of.character = ord(given)
            case "list":
                self._list(of.list, wit["element"], given)
            case "tuple":
                if type(given) is not list or len(given) != len(wit["elements"]):
                    _refuse(f"a list of {len(wit['elements'])}", given)
                for index, element in enumerate(self._vector(of.tuple, Value, len(given))):
                    self._member(element, wit["elements"][index], given[index], index)
            case "record":
                self._record(of.record, wit["fields"], given)
            case "enum":
                if given not in wit["names"]:
                    _refuse(f"one of {quoted(wit['names'])}", given)
                self._text(of.enumeration, given)
            case "flags":
                if type(given) is not list or not all(name in wit["names"] for name in given):
                    _refuse(f"a list drawn from {quoted(wit['names'])}", given)
                names = set(given)
                entries = self._vector(of.flags, ffi.wasm_name_t, len(names))
                for entry, name in zip(entries, names, strict=True):
                    self._text(entry, name)
            case "option":
                if given is not None:
                    of.option = self._allocate(Value, 1)
                    self._fill(of.option[0], wit["inner"], given)
            case "variant":
                self._text(of.variant.discriminant, self._case(of.variant, wit, given))
            case "result":
                of.result.is_ok = self._case(of.result, wit, given) == "ok"
            case _:
                setattr(of, kind, _number(kind, given))

    def _vector(self, vector: Any, element: Any, length: int) -> Any:
        vector.size = length
        vector.data = elements = self._allocate(element, length)
        return elements

    def _text(self, vector: Any, text: str) -> None:
        self._held.append(encoded := text.encode())
        vector.size = len(encoded)
        vector.data = ctypes.cast(encoded, type(vector.data))  # type: ignore[arg-type]

    def _list(self, vector: Any, element: WitType, given: Any) -> None:
        kind = element["kind"]
        if kind == "u8" and type(given) is str:
            given = given.encode()
        elif type(given) is not list:
            _refuse("a list or a string" if kind == "u8" else "a list", given)
        slots = self._vector(vector, Value, len(given))
        if packed := _packed(kind, given):
            memoryview(slots).cast("B")[::_SIZE] = bytes([_TAGS[kind]]) * len(given)
            _numbers(slots, packed.typecode)[:] = packed
        else:
            for index, slot in enumerate(slots):
                self._member(slot, element, given[index], index)

    def _record(self, vector: Any, fields: list[Parameter], given: Any) -> None:
        if type(given) is not dict:
            _refuse("an object", given)
        entries = self._vector(vector, ffi.wasmtime_component_valrecord_entry_t, len(fields))
        for entry, field in zip(entries, fields, strict=True):
            self._text(entry.name, field["name"])
            self._member(entry.val, field["type"], given.get(field["name"]), field["name"])

    def _case(self, holder: Any, wit: WitType, given: Any) -> str:
        cases = cases_of(wit)
        if type(given) is str and given in cases and cases[given] is None:
            return given
        if type(given) is not dict or len(given) != 1 or not given.keys() <= cases.keys():
            _refuse(f"an object whose only key is one of {quoted(list(cases))}", given)
        [(name, payload)] = given.items()
        if payload_type := cases[name]:
            holder.val = self._allocate(Value, 1)
            self._member(holder.val[0], payload_type, payload, name)
        elif payload is not None:
            _refuse(f'"{name}", which has no payload', given)
        return str(name)


def _number(kind: str, given: Any) -> int | float:
    if kind in INTEGER_RANGES:
        low, high = INTEGER_RANGES[kind]
        if type(given) is float and given.is_integer() and abs(given) < 2**53:
            given = int(given)
        if type(given) is not int or not low <= given <= high:
            _refuse(f"a whole number from {low} to {high}", given)
        return given
    if type(given) not in (int, float):
        _refuse("a number", given)
    if abs(given) >= _F32_MAX if kind == "f32" else abs(given) > _F64_MAX:
        _refuse(f"within the range of {kind}", given)
    return float(given)


def _packed(kind: str, given: Any) -> "array[Any] | None":
    """A list of numbers, checked at C speed. None sends it the slow way, which names the fault."""
    if kind not in _ARRAY_CODES or not given:
        return None
    allowed = {int} if kind in INTEGER_RANGES else {int, float}
    if type(given) is list and not set(map(type, given)) <= allowed:
        return None
    if kind == "f32" and max(map(abs, given)) >= _F32_MAX:
        return None
    try:
        return array(_ARRAY_CODES[kind], given)
    except OverflowError:
        return None


def to_json(value: Any) -> Any:
    kind, of = _KINDS[value.kind], value.of
    match kind:
        case "string":
            return _string(of.string)
        case "bool":
            return of.boolean
        case "char":
            return chr(of.character)
        case "list":
            return _elements(of.list)
        case "tuple":
            return [to_json(element) for element in of.tuple.data[: of.tuple.size]]
        case "record":
            fields = of.record.data[: of.record.size]
            return {_string(field.name): to_json(field.val) for field in fields}
        case "enum":
            return _string(of.enumeration)
        case "flags":
            return [_string(name) for name in of.flags.data[: of.flags.size]]
        case "option":
            return _payload(of.option)
        case "variant":
            return {_string(of.variant.discriminant): _payload(of.variant.val)}
        case "result":
            return {"ok" if of.result.is_ok else "err": _payload(of.result.val)}
        case _:
            return getattr(of, kind)


def _string(vector: Any) -> str:
    return ctypes.string_at(vector.data, vector.size).decode()


def _payload(pointer: Any) -> Any:
    return to_json(pointer[0]) if pointer else None


def _elements(vector: Any) -> list[Any]:
    if not vector.size:
        return []
    elements = (Value * vector.size).from_address(ctypes.addressof(vector.data[0]))
    if code := _ARRAY_CODES.get(_KINDS[elements[0].kind]):
        return _numbers(elements, code).tolist()
    return [to_json(element) for element in elements]
