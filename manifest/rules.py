"""Reads one price rule or access rule, from a label or from a WIT annotation."""

import re

from tollhouse.manifest.errors import quoted
from tollhouse.manifest.fields import Fields
from tollhouse.manifest.model import Access, Price
from tollhouse.manifest.money import MAX_CREDITS

PRICE_KEYS = ("credits", "payer", "free_for", "sponsor_from")
ACCESS_RULES = "public, authenticated, owner or role(a, b)"

_ROLES = re.compile(r"role\s*\(([^()]*)\)", re.IGNORECASE)


def read_price(rule: Fields, ignored: list[str]) -> Price | None:
    """None if the rule is free. What it asks and we do not enforce is added to `ignored`."""
    rule.only(PRICE_KEYS)
    credits = rule.members.get("credits", 0)
    if type(credits) is not int or not 0 <= credits <= MAX_CREDITS:
        rule.refuse("credits", f"a whole number from 0 to {MAX_CREDITS}")
    payer, exempt = rule.text("payer"), rule.texts("free_for")
    rule.text("sponsor_from")
    if rule.members and "credits" not in rule.members:
        ignored.append(rule.about("credits", "is missing, so the tool is free"))
    if not credits:
        return None
    if payer not in ("", "caller"):
        ignored.append(rule.about("payer", f"is {quoted(payer)}: only callers pay, so it is free"))
        return None
    if others := sorted(set(exempt) - {"wallet"}):
        ignored.append(rule.about("free_for", f'{quoted(others)} exempts nobody; "wallet" does'))
    return Price(credits, "wallet" in exempt)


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
