"""Prints the ledger's rows as a table, JSON or CSV, as they come."""

import csv
import dataclasses
import functools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime
from itertools import chain, islice
from operator import attrgetter
from typing import Any

import click

from tollhouse.commands.display import printable
from tollhouse.wire.price import usage_text

# A table's columns are as wide as its first rows need, so that the rest can stream.
MEASURED_ROWS = 1000
MAX_COLUMN_WIDTH = 60
# Where a spreadsheet would start a formula. In some countries a semicolon starts a cell.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20'])""")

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
    click.echo(json.dumps(document, default=_moment))


def print_records(style: str, columns: Sequence[str], records: Iterable[object]) -> None:
    print_rows(style, columns, map(attrgetter(*columns), records))


def print_rows(style: str, columns: Sequence[str], rows: Iterable[Row]) -> None:
    rows = iter(rows)
    # Reading before printing means that a refusal leaves nothing on stdout.
    first = list(islice(rows, MEASURED_ROWS))
    if style == "json":
        sys.stdout.writelines(_json(columns, chain(first, rows)))
    elif style == "csv":
        writer = csv.writer(sys.stdout, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows(map(_csv_cell, row) for row in chain(first, rows))
    else:
        sys.stdout.writelines(_table(columns, first, rows))
    sys.stdout.flush()


def _moment(value: date) -> str:
    text = value.isoformat()
    return text.replace("+00:00", "Z") if isinstance(value, datetime) else text


def _json(columns: Sequence[str], rows: Iterable[Row]) -> Iterator[str]:
    encode = json.JSONEncoder(default=_moment).encode
    yield "["
    for number, row in enumerate(rows):
        yield (",\n" if number else "") + encode(dict(zip(columns, row, strict=True)))
    yield "]\n"


def _csv_cell(value: object) -> object:
    if isinstance(value, dict):
        return usage_text(value)
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", printable(value))
    if isinstance(value, bool):
        return str(value).lower()
    return _moment(value) if isinstance(value, date) else value


def _table_cell(value: object) -> str:
    if isinstance(value, dict):
        return usage_text(value)
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, date):
        return _moment(value)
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
