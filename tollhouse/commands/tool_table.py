"""Lists an app's tools on a terminal."""

from collections.abc import Callable, Sequence

import click

from tollhouse.manifest.model import Tool
from tollhouse.wire.printable import printable


def echo_tools(
    headings: Sequence[str], tools: Sequence[Tool], cells: Callable[[Tool], Sequence[str]]
) -> None:
    """A metered price's rates follow the table, since they are too long for a column."""
    rows = [headings, *([printable(cell) for cell in cells(tool)] for tool in tools)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
    for tool in tools:
        if tool.price and tool.price.rates:
            click.echo("\n" + printable(f"{tool.name}: {tool.price.rates}"))
