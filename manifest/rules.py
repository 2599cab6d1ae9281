"""Reads one price, access rule, `when` or `in`, from a label or from a WIT annotation."""

import re
from collections.abc import Mapping
from typing import Any

from tollhouse.manifest.errors import ManifestError, member_path, quoted
from tollhouse.manifest.fields import Fields
from tollhouse.manifest.model import Access
from tollhouse.manifest.money import MAX_CREDITS
from tollhouse.manifest.pointers import POINTER, is_pointer, steps
from tollhouse.manifest.price import OWN_UNITS, Meter, Price
from tollhouse.wire.price import UNIT

PRICE_KEYS = (
    "credits",
    "payer",
    "free_for",
    "sponsor_from",
    "max",
    "meters",
    "at_least",
    "failed_if",
)
MAX_METERS = 8  # in each list
MAX_POINTERS = 4  # for one count, and in one `when`
ACCESS_RULES = "public, authenticated, owner or role(a, b)"
PLACES = ("path", "query", "body", "whole_body", "form", "file")

_ROLES = re.compile(r"role\s*\(([^()]*)\)", re.IGNORECASE)


def read_price(rule: Fields, ignored: list[str]) -> Price | None:
    """None if the rule is free. What it asks and we do not enforce is added to `ignored`."""
    rule.only(PRICE_KEYS)
    credits = _whole(rule, "credits", 0, default=0)
    payer, exempt = rule.text("payer"), rule.texts("free_for")
    rule.text("sponsor_from")
    meters, at_least = _meters(rule, "meters") or (), _meters(rule, "at_least")
    most = _whole(rule, "max", max(1, credits)) if meters or at_least else None
    if most is None and rule.members.get("max") is not None:
        raise ManifestError(rule.about("max", "limits `meters`, and there are none"))
    failed_if = rule.members.get("failed_if")
    if failed_if is not None and not is_pointer(failed_if):
        rule.refuse("failed_if", POINTER)
    if not (most or credits):
        if rule.members and "credits" not in rule.members:
            ignored.append(rule.about("credits", "is missing, so the tool is free"))
        return None
    if payer not in ("", "caller"):
        ignored.append(rule.about("payer", f"is {quoted(payer)}: only callers pay, so it is free"))
        return None
    if others := sorted(set(exempt) - {"wallet"}):
        ignored.append(rule.about("free_for", f'{quoted(others)} exempts nobody; "wallet" does'))
    return Price(credits, "wallet" in exempt, most, meters, at_least if most else None, failed_if)


def _whole(fields: Fields, key: str, least: int, default: int | None = None) -> int:
    value = fields.members.get(key, default)
    if type(value) is not int or not least <= value <= MAX_CREDITS:
        fields.refuse(key, f"a whole number from {least} to {MAX_CREDITS}")
    return value


def _meters(rule: Fields, key: str) -> tuple[Meter, ...] | None:
    if (listed := rule.get(key, list)) is None:
        return None
    if len(listed) > MAX_METERS:
        raise ManifestError(rule.about(key, f"has more than {MAX_METERS} entries"))
    meters: dict[str, Meter] = {}
    for index, entry in enumerate(listed):
        fields = Fields(entry, rule.owner, f"{member_path(rule.path, key)}[{index}]")
        meter = _meter(fields, may_be_reported=key == "meters")
        if meters.setdefault(meter.unit, meter) is not meter:
            complaint = "is used twice; for a count in several places, give `from` a list"
            raise ManifestError(fields.about("unit", complaint))
    return tuple(meters.values())


def _meter(fields: Fields, may_be_reported: bool) -> Meter:
    fields.only(("unit", *(["from"] if may_be_reported else []), "credits", "per"))
    unit, source = fields.text("unit"), fields.members.get("from")
    pointers: list[Any] = source if isinstance(source, list) else [source]
    if source is None:
        pointers = []
        if unit not in OWN_UNITS:
            unless = ", unless `from` says where the app reports it" if may_be_reported else ""
            fields.refuse("unit", f"one of {', '.join(OWN_UNITS)}{unless}")
    elif not (0 < len(pointers) <= MAX_POINTERS and all(map(is_pointer, pointers))):
        fields.refuse("from", f"{POINTER}, or a list of up to {MAX_POINTERS}")
    elif unit in OWN_UNITS:
        raise ManifestError(fields.about("from", f"is not for {unit}, which the manager counts"))
    elif not UNIT.fullmatch(unit):
        fields.refuse("unit", "up to 32 of a-z, 0-9 and _, beginning with a letter")
    rate = _whole(fields, "credits", 0, default=0), _whole(fields, "per", 1, default=1)
    return Meter(unit, *rate, tuple(pointers))


def read_when(rules: Fields) -> Mapping[str, str | None]:
    when = rules.child("when").members
    sound = all(is_pointer(key) and isinstance(value, str | None) for key, value in when.items())
    if len(when) > MAX_POINTERS or not sound:
        wanted = f'up to {MAX_POINTERS} JSON Pointers with strings or null, as in {{"/model": "a"}}'
        rules.refuse("when", wanted)
    if any(step.isdecimal() for pointer in when for step in steps(pointer)):
        raise ManifestError(rules.about("when", "cannot point into an array"))
    return dict(sorted(when.items()))


def read_places(rules: Fields) -> Mapping[str, str]:
    places = rules.child("in")
    for name, place in places.members.items():
        if place not in PLACES:
            places.refuse(name, f"one of {', '.join(PLACES)}")
    in_body = [place for place in places.members.values() if place not in ("path", "query")]
    if "whole_body" in in_body and len(in_body) > 1:
        raise ManifestError(rules.about("in", 'can put nothing in the body beside a "whole_body"'))
    return places.members


def read_access(rule: str) -> Access | None:
    """None for a public route. Raises ValueError on an unknown rule."""
    rule = rule.strip()
    match rule.lower():
        case "" | "public":
            return None
        case "authenticated":
            return Access("authenticated")
        case "owner":
            return Access("owner")
    listed = _ROLES.fullmatch(rule)
    roles = [role.strip() for role in listed[1].split(",")] if listed else []
    if not roles or not all(role and role.isprintable() for role in roles):
        raise ValueError(rule)
    return Access("role", tuple(dict.fromkeys(roles)))
