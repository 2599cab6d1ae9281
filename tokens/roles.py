"""The platform's roles, and where a token holds its roles and scopes."""

from typing import Any

from tollhouse.manifest.pointers import steps
from tollhouse.tokens.rules import Rules

MANAGER = "privasys-platform:manager"
MONITORING = "privasys-platform:monitoring"
BILLING = "privasys-platform:billing"

_ALWAYS_READ = ("roles", "/realm_access/roles")
_SCOPE_CLAIMS = ("scope", "scp")  # RFC 9068's, and Entra's
_NO_ROLES: frozenset[str] = frozenset()  # one for all, since most remembered tokens have none


def roles_in(claims: dict[str, Any], rules: Rules) -> frozenset[str]:
    roles = [role for place in (*_ALWAYS_READ, *rules.roles_claims) for role in _at(place, claims)]
    aliases = rules.role_aliases
    return frozenset(roles + [aliases[role] for role in roles if role in aliases]) or _NO_ROLES


def has_scope(claims: dict[str, Any], scope: str) -> bool:
    return any(scope in _at(place, claims) for place in _SCOPE_CLAIMS)


def strings(value: object) -> list[str]:
    """The strings of an array, or the keys of an object."""
    items = value if isinstance(value, list | dict) else ()
    return [item for item in items if isinstance(item, str)]


def _at(place: str, claims: dict[str, Any]) -> list[str]:
    value: object = claims
    for step in steps(place) if place[0] == "/" else (place,):
        value = value.get(step) if isinstance(value, dict) else None
    return value.split(" ") if place in _SCOPE_CLAIMS and isinstance(value, str) else strings(value)
