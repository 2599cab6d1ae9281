"""What is asked of an issuer, and what it grants."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from tollhouse.client.errors import ConnectionFailed

_Text = Annotated[str, Meta(min_length=1)]


class SignInFailed(ConnectionFailed):
    """No token could be had. Nothing was sent to the manager."""


class Registration(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Who we are to the issuer, and what its tokens are to be good for."""

    issuer: _Text
    client_id: _Text
    client_secret: _Text | None = None
    auth_method: Literal["client_secret_basic", "client_secret_post"] = "client_secret_basic"
    scope: _Text | None = None
    resource: _Text | None = None  # RFC 8707
    audience: _Text | None = None  # Auth0's name for it


class Grant(Struct, frozen=True):
    access_token: str
    renew_at: float
    expires_at: float
    refresh_token: str | None = None
