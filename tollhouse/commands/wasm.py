"""`tollhouse wasm`: building a priced component."""

import hashlib
from importlib.util import find_spec
from pathlib import Path

import click

from tollhouse.commands.manifest import FILE, print_tools, reported
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.wit.rules import Annotations
from tollhouse.manifest.wit.section import read_component, read_docs, with_docs
from tollhouse.manifest.wit.source import read_world
from tollhouse.sandbox.messages import MISSING_EXTRA, Exports


@click.group("wasm")
def command() -> None:
    """Prepare a WebAssembly component."""


@command.command()
@click.argument("wit", type=FILE)
@click.argument("component", type=FILE)
@click.option("-o", "--output", type=FILE, required=True, help="Where to write the result.")
@click.option("--world", "world_name", help="The world to read, if WIT has several.")
def annotate(wit: Path, component: Path, output: Path, world_name: str | None) -> None:
    """Fold the prices and access rules of WIT into COMPONENT, checked against its exports.

    WIT is a .wit file or a folder of them.
    """
    with reported():
        world = read_world(wit, world_name)
        world.preview("APP")  # reports most mistakes before the slow step
        content = read_component(component)
        try:
            exports = _exports(with_docs(content, {}))
        except ManifestError as error:
            raise ManifestError(f"{component}: {error}") from None
        docs = world.docs_for(exports.functions, exports.uncallable)
        annotated = with_docs(content, docs)
        manifest = Annotations(read_docs(annotated), exports.functions, world.places).manifest(
            "APP"
        )
    try:
        with click.open_file(output, "wb", atomic=True) as file:
            file.write(annotated)
    except OSError as error:
        raise click.ClickException(f"{output}: {error.strerror}") from None
    for remark in manifest.ignored:
        click.echo(f"Warning: {remark}", err=True)
    for name in exports.uncallable:
        click.echo(f"Warning: {name} is not served: its types have no JSON form", err=True)
    print_tools(manifest)
    click.echo(f"\n{output} is sha256:{hashlib.sha256(annotated).hexdigest()}")


def _exports(content: bytes) -> Exports:
    if find_spec("wasmtime") is None:
        raise click.ClickException(MISSING_EXTRA)
    from tollhouse.sandbox.compiler import compile_component
    from tollhouse.sandbox.engine import new_engine

    return compile_component(new_engine(optimise=False), content)[1]
