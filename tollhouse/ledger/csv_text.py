"""Writes rows as CSV that a spreadsheet will show, and not run."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from datetime import date, datetime
from itertools import chain, islice

from tollhouse.wire.price import usage_text
from tollhouse.wire.printable import printable

CHUNK_ROWS = 1000
# Where a spreadsheet would start a formula. In some countries a semicolon starts a cell.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20'])""")


def csv_chunks(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    remaining = chain([columns], rows)
    while chunk := list(islice(remaining, CHUNK_ROWS)):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in chunk)
        yield text.getvalue()


def date_text(value: date) -> str:
    text = value.isoformat()
    return text.replace("+00:00", "Z") if isinstance(value, datetime) else text


def _cell(value: object) -> object:
    if isinstance(value, dict):
        return usage_text(value)
    if isinstance(value, list):
        value = ", ".join(value)
    if isinstance(value, str):
        return _FORMULA.sub(r"\1'", printable(value))
    if isinstance(value, bool):
        return str(value).lower()
    return date_text(value) if isinstance(value, date) else value
