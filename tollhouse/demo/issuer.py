"""An OIDC issuer for development. It signs a token for anyone who asks."""

import secrets
import time
from collections.abc import Sequence
from typing import Any

import click
import jwt
import msgspec
from aiohttp import web

from tollhouse.attestation.certificates import new_key
from tollhouse.demo.sign_in import CodeFlow

AUDIENCE = "privasys-platform"
TOKEN_SECONDS = 12 * 3600


class _Ask(msgspec.Struct):
    sub: str
    roles: list[str] = []


class Issuer:
    def __init__(self, url: str) -> None:
        self.url = url
        self.rotate()

    def rotate(self) -> None:
        self.key = new_key()
        self._signer = jwt.PyJWK(jwt.algorithms.ECAlgorithm.to_jwk(self.key, as_dict=True))
        self.key_id = secrets.token_hex(8)

    def token(self, subject: str, roles: Sequence[str] = (), **more: Any) -> str:
        """A claim given as None is left out."""
        expires = int(time.time()) + TOKEN_SECONDS
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": subject, "exp": expires}
        claims |= {"roles": list(roles) or None, **more}
        present = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode(present, self._signer, "ES256", {"kid": self.key_id})

    def jwks(self) -> dict[str, Any]:
        jwk = jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True)
        return {"keys": [jwk | {"kid": self.key_id, "use": "sig", "alg": "ES256"}]}

    def application(self) -> web.Application:
        flow = CodeFlow(self.url, self.token)

        async def discovery(_request: web.Request) -> web.Response:
            named = {"issuer": self.url, "jwks_uri": f"{self.url}/jwks"}
            return web.json_response(named | flow.metadata)

        async def keys(_request: web.Request) -> web.Response:
            return web.json_response(self.jwks())

        async def token(request: web.Request) -> web.Response:
            try:
                ask = msgspec.json.decode(await request.read(), type=_Ask)
            except ValueError as error:
                return web.json_response({"error": str(error)}, status=400)
            signed = self.token(ask.sub, ask.roles)
            return web.json_response({"access_token": signed, "token_type": "Bearer"})

        application = web.Application()
        application.router.add_get("/.well-known/openid-configuration", discovery)
        application.router.add_get("/jwks", keys)
        application.router.add_post("/token", token)
        flow.add_to(application)
        return application


@click.command()
@click.option("--listen", default="127.0.0.1:9000", show_default=True, metavar="HOST:PORT")
@click.option("--url", help="The issuer's name in tokens.  [default: http://HOST:PORT]")
def main(listen: str, url: str | None) -> None:
    """Run the development token issuer. POST {"sub", "roles"} to /token for a token."""
    host, _, port = listen.rpartition(":")
    if not (host and port.isdecimal()):
        raise click.BadParameter('it must look like "127.0.0.1:9000"', param_hint="--listen")
    try:
        web.run_app(Issuer(url or f"http://{listen}").application(), host=host, port=int(port))
    except (OSError, ValueError, OverflowError) as error:
        raise click.ClickException(f"cannot listen on {listen}: {error}") from None


if __name__ == "__main__":
    main()
