"""tollhouse logout"""

import asyncio

import click

from tollhouse.client.sign_in.grants import Registration, SignInFailed
from tollhouse.client.sign_in.oauth import reach
from tollhouse.client.sign_in.store import Store
from tollhouse.commands.display import printable
from tollhouse.commands.options import clean_exit


@click.command()
@click.argument("issuer", required=False)
@clean_exit
def command(issuer: str | None) -> None:
    """Forget the login at ISSUER, or all logins, and have the issuer revoke each."""
    with Store().changing() as logins:
        ended = [logins.pop(name) for name in list(logins) if issuer in (None, name)]
    if issuer and not ended:
        raise SignInFailed(f"you are not logged in at {issuer}; `tollhouse login` lists where")
    for login in ended:
        click.echo(printable(f"Logged out of {login.registration.issuer}"))
        try:
            if token := login.grant.refresh_token:
                asyncio.run(_revoke(login.registration, token))
        except SignInFailed as error:
            click.echo(printable(f"The refresh token was not revoked: {error}"), err=True)


async def _revoke(registration: Registration, refresh_token: str) -> None:
    async with reach(registration) as issuer:
        await issuer.revoke(refresh_token)
