"""`tollhouse manifest`: what an author needs in order to know what an image will charge."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import click

from tollhouse.commands.tool_table import echo_tools
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.files import read_manifest_file
from tollhouse.manifest.label import LABEL, decode_label, encode_label, read_labels
from tollhouse.manifest.lint import advice, differences, problems
from tollhouse.manifest.model import Manifest, Tool
from tollhouse.manifest.oci import layout_digests, read_layout, write_layout
from tollhouse.manifest.served import tool_document
from tollhouse.manifest.wit.source import read_world

FILE = click.Path(path_type=Path)


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except ManifestError as error:
        raise click.ClickException(str(error)) from None


@click.group("manifest")
def command() -> None:
    """Write or check an app's manifest, and turn it into an image label."""


def _prices(_context: click.Context, _option: object, given: tuple[str, ...]) -> dict[str, int]:
    pairs = [each.rpartition("=")[::2] for each in given]
    if not all(name and credits.isdecimal() and len(credits) < 20 for name, credits in pairs):
        raise click.BadParameter('it must look like "search=5000", in whole credits')
    return {name: int(credits) for name, credits in pairs}


@command.command("import")
@click.option("--openapi", metavar="FILE_OR_URL", help="An OpenAPI 3.0 or 3.1 description.")
@click.option("--mcp", metavar="URL", help="A running MCP server.")
@click.option("--into", type=FILE, help="Create or update this manifest, keeping its rules.")
@click.option(
    "--price",
    "prices",
    multiple=True,
    metavar="NAME=CREDITS",
    callback=_prices,
    help="Set a tool's price; NAME may hold *. Repeatable.",
)
@click.option("--only", multiple=True, metavar="PATHS", help="Such as '/v1/audio/*'. Repeatable.")
@click.option("--base-path", metavar="PATH", help="Begins every path. Default: from `servers`.")
def import_(
    openapi: str | None,
    mcp: str | None,
    into: Path | None,
    prices: dict[str, int],
    only: tuple[str, ...],
    base_path: str | None,
) -> None:
    """Write a manifest for a service that already exists.

    It is printed, unless --into names a file. What changed is shown on stderr.
    """
    # These are slow to import, and only this command needs them.
    from tollhouse.commands.display import printable
    from tollhouse.importer.mcp import import_mcp
    from tollhouse.importer.merging import merge
    from tollhouse.importer.openapi import import_openapi
    from tollhouse.importer.saving import as_text, save

    if bool(openapi) == bool(mcp):
        raise click.UsageError("give either --openapi or --mcp")
    if mcp and (only or base_path):
        raise click.UsageError("--only and --base-path go with --openapi")
    try:
        existing = read_manifest_file(into)[0] if into and os.path.exists(into) else {}
        draft = import_mcp(mcp) if mcp else import_openapi(openapi or "", only, base_path)
        merged = merge(existing, draft, prices)
        if not into:
            click.echo(as_text(merged.document).encode(), nl=False)
        elif merged.document != existing:
            save(into, merged.document)
    except ManifestError as error:
        raise click.ClickException(printable(str(error))) from None
    notes = [f"Note: {note}" for note in merged.notes + problems(merged.manifest)]
    for line in (merged.changes or ["Nothing has changed."]) + notes:
        click.echo(printable(line), err=True)


@command.command()
@click.argument("file", type=FILE)
def label(file: Path) -> None:
    """Print FILE as the value of the label org.privasys.manifest."""
    click.echo(_label_value(file))


@command.command()
@click.argument("file", type=FILE)
@click.argument("folder", type=FILE)
def layout(file: Path, folder: Path) -> None:
    """Write an image that holds only FILE's label, and print its digest.

    It is an OCI layout in a new FOLDER, for development with no Docker.
    """
    labels = {LABEL: _label_value(file)}
    try:
        folder.mkdir(parents=True)  # an existing layout would lose its index
        click.echo(write_layout(folder, labels))
    except FileExistsError:
        raise click.ClickException(f"{folder} exists; remove it, or name a new folder") from None
    except OSError as error:
        raise click.ClickException(f"{folder}: {error.strerror}") from None


def _label_value(file: Path) -> str:
    with reported():
        document, manifest = read_manifest_file(file)
    for problem in problems(manifest):
        click.echo(f"Warning: {file}: {problem}", err=True)
    return encode_label(document)


@command.command()
@click.argument("file", type=FILE)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.option("--world", help="The world to read, if the WIT has several.")
def lint(file: Path, as_json: bool, world: str | None) -> None:
    """Show what each tool in FILE will charge, and whom it admits.

    FILE is a JSON manifest, a .wit file or a folder of them.
    Fails if FILE would not load, or if a price or rule in it would not be enforced.
    """
    with reported():
        if file.suffix.lower() == ".wit" or file.is_dir():
            manifest, hints, source = read_world(file, world).preview("APP"), [], ""
        else:
            _, manifest = read_manifest_file(file)
            hints, source = list(advice(manifest)), f"{file}: "
    found = problems(manifest)
    if as_json:
        tools = [tool_document(replace(tool, input_schema=None)) for tool in manifest.tools]
        click.echo(json.dumps({"tools": tools, "problems": found, "advice": hints}))
    else:
        print_tools(manifest)
        for hint in hints:
            click.echo(f"Advice: {hint}", err=True)
        for problem in found:
            click.echo(f"Error: {source}{problem}", err=True)
    if found:
        raise SystemExit(1)


def print_tools(manifest: Manifest) -> None:
    echo_tools(("TOOL", "ENDPOINT", "PRICE", "ACCESS"), manifest.tools, _row)
    if configure := manifest.configure:
        wait = "it is optional" if configure.optional else "the app waits for it"
        click.echo(f"\nOnly the owner may {configure.method} {configure.path}, and {wait}.")


def _row(tool: Tool) -> tuple[str, ...]:
    return (
        tool.name,
        f"{tool.method or ''} {tool.endpoint}".strip() if tool.endpoint else "-",
        _price(tool),
        tool.access.rule if tool.access else "public",
    )


def _price(tool: Tool) -> str:
    if not tool.price:
        return "free"
    exempt = ", free for wallets" if tool.price.free_for_wallet else ""
    return f"{tool.price.limit}{exempt}"


@command.command()
@click.argument("file", type=FILE)
@click.argument("image")
def check(file: Path, image: str) -> None:
    """Fail unless IMAGE carries FILE as its label.

    IMAGE is a name that Docker knows or can pull, or an OCI layout: FOLDER or FOLDER@sha256:DIGEST.
    """
    with reported():
        document, _ = read_manifest_file(file)
        labels = _layout_labels(image) if _is_layout(image) else _engine_labels(image)
        if LABEL not in labels:
            raise ManifestError(f"{image} has no label {LABEL}, so all its tools would be free")
        read_labels(labels)
    found = list(differences(document, decode_label(labels[LABEL])))
    for difference in found:
        click.echo(difference)
    if found:
        raise click.ClickException(f"{file} and the label of {image} differ")
    click.echo(f"{image} carries {file}")


def _is_layout(image: str) -> bool:
    """A source folder often has the name of the image that is built from it."""
    folder = image.partition("@sha256:")[0]
    return folder.startswith((".", "/")) or Path(folder, "oci-layout").is_file()


def _layout_labels(image: str) -> Mapping[str, str]:
    folder, _, hex_digest = image.partition("@sha256:")
    digests = [f"sha256:{hex_digest}"] if hex_digest else layout_digests(Path(folder))
    if len(digests) != 1:
        raise ManifestError(f"{folder} lists {len(digests)} images; name one as FOLDER@sha256:…")
    return read_layout(Path(folder), digests[0])


def _engine_labels(image: str) -> Mapping[str, str]:
    import docker  # slow to import, and only this command needs it
    from docker.errors import APIError, DockerException, ImageNotFound

    try:
        with closing(docker.from_env()) as engine:
            try:
                return engine.images.get(image).labels
            except ImageNotFound:
                click.echo(f"Pulling {image}", err=True)
                return engine.images.pull(image).labels
    except APIError as error:
        raise ManifestError(f"cannot get {image}: {error.explanation}") from None
    except (DockerException, OSError) as error:
        raise ManifestError(f"cannot ask Docker about {image}: {error}") from None


@command.command()
def schema() -> None:
    """Print the manifest's JSON Schema, for editors."""
    click.echo(files("tollhouse.manifest").joinpath("schema.json").read_bytes(), nl=False)
