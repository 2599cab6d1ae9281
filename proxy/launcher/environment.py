"""Which of a load's variables its app gets, and how their values are kept out of what we show."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.model import Manifest
from tollhouse.proxy.config.loads import Load, LoadError
from tollhouse.proxy.config.variables import FromFile, about, value_problem

_OURS = ("PORT", "FORWARDED_ALLOW_IPS")
_OUR_PREFIX = "PRIVASYS_"
# Hiding "1", "true" or "debug" wherever it stands would ruin a log, and give the value away.
_SHORTEST_SECRET = 6
_HIDDEN = b"[hidden]"


@dataclass(frozen=True, slots=True)
class Variables:
    values: dict[str, str] = field(default_factory=dict, repr=False)
    ignored: tuple[str, ...] = ()

    def hidden_in(self, output: bytes) -> bytes:
        forms = {form.encode() for value in self.values.values() for form in _forms(value)}
        for form in sorted(forms, key=len, reverse=True):
            output = output.replace(form, _HIDDEN)
        return output


def admitted_variables(load: Load, manifest: Manifest) -> Variables:
    """Blocks."""
    values, ignored = {}, []
    for name, source in load.env.items():
        if reason := _reason_to_ignore(name, load, manifest):
            ignored.append(f"{about(name)} is not set: {reason}")
        else:
            values[name] = _read(name, source) if isinstance(source, FromFile) else source
    return Variables(values, tuple(ignored))


def _reason_to_ignore(name: str, load: Load, manifest: Manifest) -> str | None:
    if load.wasm:
        return "a Wasm app has no environment"
    if name in _OURS or name.startswith(_OUR_PREFIX):
        return "the name is the manager's own"
    if name not in manifest.env:
        return "the label does not list it in `x-privasys.env`"
    if load.upstream:
        return "the manager does not start an `upstream`"
    return None


def _read(name: str, source: FromFile) -> str:
    try:
        value = source.read()
    except ManifestError as error:
        raise LoadError(f"{about(name)}: {error}") from None
    if problem := value_problem(value):
        raise LoadError(f"{about(name)} {problem}")
    return value


def _forms(value: str) -> Iterable[str]:
    """As it is, and as a JSON log has it. Line by line too, since a log is cut between lines."""
    for part in (value, *map(str.strip, value.splitlines())):
        if len(part) >= _SHORTEST_SECRET:
            yield from (part, json.dumps(part)[1:-1])
