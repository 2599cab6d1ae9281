"""Which of an issuer's tokens count, and how they are read."""

from typing import Annotated

from msgspec import Meta, Struct, field

from tollhouse.manifest.pointers import POINTER, is_pointer

PLATFORM_AUDIENCE = "privasys-platform"

_Text = Annotated[str, Meta(min_length=1)]
# RFC 6749, section 3.3. It leaves out `"` and `\`, so a scope can be quoted in a header.
Scope = Annotated[str, Meta(pattern=r"^[!#-\[\]-~]{1,255}\Z")]


class Rules(Struct, frozen=True, forbid_unknown_fields=True):
    issuer: _Text
    audience: _Text = PLATFORM_AUDIENCE
    other_audiences: tuple[_Text, ...] = ()
    client_ids: tuple[_Text, ...] = ()  # whose tokens count although they have no audience
    roles_claim: _Text | tuple[_Text, ...] = "roles"  # names of claims, or JSON Pointers
    role_aliases: dict[_Text, _Text] = field(default_factory=dict)
    pay_scope: Scope | None = None

    def __post_init__(self) -> None:
        if any(place[0] == "/" and not is_pointer(place) for place in self.roles_claims):
            raise ValueError(f"`roles_claim` must be a claim's name, or {POINTER}")

    @property
    def roles_claims(self) -> tuple[str, ...]:
        return (self.roles_claim,) if isinstance(self.roles_claim, str) else self.roles_claim
