"""A program that checks arguments against a schema: a line of JSON in, and a line out.

An app's author wrote the schema, and a pattern or a few references can take for ever. Only the end
of a process stops all such work, so this one ends when a check has had its share of the processor.
"""

import itertools
import json
import re
import signal
import sys
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker, ValidationError
from jsonschema.validators import extend, validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable
from regress import Regex, RegressError

from tollhouse.explorer.complaints import complaints

CPU_SECONDS = 1
MAX_PROBLEMS = 100
_FORMATS = FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])  # these need no other package


def check(schema_text: str, arguments_text: str) -> dict[str, Any]:
    """`unchecked` says why the problems may not be all that there are."""
    problems: dict[tuple[tuple[str | int, ...], str], None] = {}
    unchecked = None
    try:
        schema = _exact(schema_text)
        draft = validator_for(schema, default=Draft202012Validator)
        kind = extend(draft, {"pattern": _pattern})  # type: ignore[no-untyped-call]
        schema.pop("$schema", None)  # or a reference to the top would bring the plain draft back
        # Given a registry, even an empty one, it fetches nothing.
        validator = kind(schema, registry=Registry(), format_checker=_FORMATS)
        errors = validator.iter_errors(_exact(arguments_text))
        for error in itertools.islice(errors, MAX_PROBLEMS):
            problems |= dict.fromkeys(complaints(error))
    except Unresolvable:
        unchecked = "its schema refers to something that it does not hold"
    except RecursionError:
        unchecked = "its schema is nested too deeply, or refers only to itself"
    except Exception:  # what a malformed schema raises is not defined
        unchecked = "its schema is malformed, or has a pattern that cannot be read"
    listed = [{"path": path, "message": message} for path, message in problems]
    return {"problems": listed[:MAX_PROBLEMS], "unchecked": unchecked}


def _pattern(_validator: Any, pattern: str, value: Any, _schema: Any) -> Iterator[ValidationError]:
    """JSON Schema's patterns are ECMAScript's. Pydantic passes on those of Python too."""
    if isinstance(value, str):
        try:
            matches = Regex(pattern, "u").find(value) is not None
        except RegressError:
            matches = re.search(pattern, value) is not None
        if not matches:
            yield ValidationError("it does not match")


def _exact(text: str) -> Any:
    """As floats, 0.07 would be no multiple of 0.01."""

    def number(written: str) -> Decimal | int:
        value = Decimal(written)
        return int(value) if value.adjusted() < 400 and value == value.to_integral() else value

    return json.loads(text, parse_float=number)


if __name__ == "__main__":
    for line in sys.stdin.buffer:
        request = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        verdict = check(*request)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), flush=True)
