"""Small WebAssembly components, written as text."""

import json

from wasmtime import wat2wasm

from tollhouse.manifest.wit.section import with_docs

CORE = """
(memory (export "memory") 1)
(global $heap (mut i32) (i32.const 1024))
(global $calls (mut i32) (i32.const 0))
(data (i32.const 64) "no")
(func (export "realloc") (param i32 i32 i32 i32) (result i32) (local $at i32)
  (local.set $at (global.get $heap))
  (global.set $heap
    (i32.and (i32.add (i32.add (local.get $at) (local.get 3)) (i32.const 15)) (i32.const -8)))
  (drop (memory.grow
    (i32.sub (i32.add (i32.shr_u (global.get $heap) (i32.const 16)) (i32.const 1)) (memory.size))))
  (local.get $at))
(func (export "echo") (param i32 i32) (result i32)
  (i32.store (i32.const 0) (local.get 0)) (i32.store (i32.const 4) (local.get 1)) (i32.const 0))
(func (export "first") (param i32 i32) (result i32) (local.get 0))
(func (export "same") (param i32) (result i32) (local.get 0))
(func (export "nothing"))
(func (export "count") (result i32)
  (global.set $calls (i32.add (global.get $calls) (i32.const 1))) (global.get $calls))
(func (export "spin") (loop (br 0)))
(func (export "recurse") (call $recurse))
(func $recurse (call $recurse))
(func (export "flood") (result i32)
  (loop (br_if 0 (i32.ne (memory.grow (i32.const 1)) (i32.const -1)))) (memory.size))
(func (export "bulk") (param i32) (result i32)
  (drop (memory.grow (i32.shr_u (local.get 0) (i32.const 16))))
  (i32.store (i32.const 0) (i32.const 1024)) (i32.store (i32.const 4) (local.get 0)) (i32.const 0))
;; 200 gives ok(200), 500 traps, and anything else gives err("no").
(func (export "outcome") (param i32) (result i32)
  (if (i32.eq (local.get 0) (i32.const 500)) (then unreachable))
  (i32.store (i32.const 0) (i32.ne (local.get 0) (i32.const 200)))
  (i32.store (i32.const 4)
    (select (i32.const 200) (i32.const 64) (i32.eq (local.get 0) (i32.const 200))))
  (i32.store (i32.const 8) (i32.const 2))
  (i32.const 0))
"""

# Each is (the core function, its signature).
ECHO = ("echo", '(param "text" string) (result string)')
OUTCOME = ("outcome", '(param "status" u32) (result (result u32 (error string)))')
NOTHING = ("nothing", "")
SPIN = ("spin", "")
_OPTIONS = '(memory (core memory $core "memory")) (realloc (core func $core "realloc"))'


def component(functions, docs=None, types=None, core=""):
    """A name such as "api/run" goes into an interface. `types` names records and their like."""
    parts = [f"(core module $module {CORE} {core}) (core instance $core (instantiate $module))"]
    for name, definition in (types or {}).items():
        parts.append(f'(type ${name}-of {definition}) (export ${name} "{name}" (type ${name}-of))')
    interfaces = {}
    for number, (name, (code, signature)) in enumerate(functions.items()):
        lifted = f'(canon lift (core func $core "{code}") {_OPTIONS})'
        parts.append(f"(func $f{number} {signature} {lifted})")
        interface, _, short = name.rpartition("/")
        interfaces.setdefault(interface, []).append(f'(export "{short}" (func $f{number}))')
    parts += interfaces.pop("", [])
    for number, (name, exports) in enumerate(interfaces.items()):
        parts.append(f"(instance $i{number} {' '.join(exports)})")
        parts.append(f'(export "{name}" (instance $i{number}))')
    return from_text(f"(component {' '.join(parts)})", docs)


def from_text(text, docs=None):
    content = bytes(wat2wasm(text))
    return content if docs is None else with_docs(content, docs)


def price(credits, **more):
    return json.dumps({"credits": credits, **more})


def wasm_entry(folder, content, name="shop", **more):
    """An app of the config file, at localhost."""
    path = folder / f"{name}.wasm"
    path.write_bytes(content)
    return {"name": name, "hostname": "localhost", "wasm": str(path), **more}
