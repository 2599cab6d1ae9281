"""Prints the ledger's rows as a table, JSON or CSV, as they come."""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import click

from tollhouse.ledger.csv_text import csv_chunks, date_text
from tollhouse.wire.price import usage_text
from tollhouse.wire.printable import printable

# A table's columns are as wide as its first rows need, so that the rest can stream.
MEASURED_ROWS = 1000
MAX_COLUMN_WIDTH = 60

Row = Sequence[Any]

# Not the one in options.py, whose import of the client would slow every report down.
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def format_options(function: Callable[..., None]) -> Callable[..., None]:
    """Adds --json and --csv, and passes `style`."""

    @json_option
    @click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
    @functools.wraps(function)
    def styled(as_json: bool, as_csv: bool, **arguments: Any) -> None:
        if as_json and as_csv:
            raise click.UsageError("choose --json or --csv, not both")
        function(style="json" if as_json else "csv" if as_csv else "table", **arguments)

    return styled


def columns_of(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def print_json(document: object) -> None:
    click.echo(json.dumps(document, default=date_text))


def print_records(style: str, columns: Sequence[str], records: Iterable[object]) -> None:
    print_rows(style, columns, map(attrgetter(*columns), records))


def print_rows(style: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
    rows = iter(rows)
    # Reading before printing means that a refusal leaves nothing on stdout.
    first = list(islice(rows, MEASURED_ROWS))
    if style == "json":
        sys.stdout.writelines(_json(columns, chain(first, rows)))
    elif style == "csv":
        sys.stdout.writelines(csv_chunks(columns, chain(first, rows)))
    else:
        sys.stdout.writelines(_table(columns, first, rows))
    sys.stdout.flush()


def _json(columns: Sequence[str], rows: Iterable[Row]) -> Iterator[str]:
    encode = json.JSONEncoder(default=date_text).encode
    yield "["
    for number, row in enumerate(rows):
        yield (",\n" if number else "") + encode(dict(zip(columns, row, strict=True)))
    yield "]\n"


def _table_cell(value: object) -> str:
    if isinstance(value, dict):
        return usage_text(value)
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, list):
        return printable(", ".join(value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, date):
        return date_text(value)
    return "" if value is None else f"{value:,}"


def _table(columns: Sequence[str], first: list[Row], rest: Iterable[Row]) -> Iterator[str]:
    head = [column.upper().replace("_", " ") for column in columns]
    layout = []
    for title, *values in zip(head, *first, strict=True):
        width = max(len(_table_cell(value)) for value in (title, *values))
        numeric = any(type(value) is int for value in values)
        layout.append(f"{{:{'>' if numeric else '<'}{min(width, MAX_COLUMN_WIDTH)}}}")
    line = "  ".join(layout).format
    for row in chain([head], first, rest):
        yield line(*map(_table_cell, row)).rstrip() + "\n"
