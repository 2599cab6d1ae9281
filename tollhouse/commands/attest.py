"""tollhouse attest"""

from pathlib import Path

import click

from tollhouse.attestation.policy import Policy
from tollhouse.attestation.sealed.session_key import SESSION_KEY_PATH, read_session_key
from tollhouse.attestation.verify import VerificationError
from tollhouse.client.attestation import Attestation
from tollhouse.client.blocking import Client
from tollhouse.commands.display import echo_report, showing_failure
from tollhouse.commands.options import NEW_FILE, Connection, connection_options, json_option


@click.command()
@click.argument("url")
@click.option("--save-policy", type=NEW_FILE, help="Write a policy that pins what was seen.")
@json_option
@connection_options
def command(url: str, save_policy: Path | None, as_json: bool, connection: Connection) -> None:
    """Verify what runs at URL, and show each check."""
    with showing_failure(as_json):
        given = connection.settings["policy"]
        policy = Policy.load(given) if isinstance(given, Path) else None
        if save_policy and policy is None:
            policy = _first_sight(url, connection)
        with connection.client(url, policy=policy) as client:
            attestation, session_key = _with_session_key(client)
    echo_report(attestation, as_json, {"session_key": session_key} if session_key else {})
    if save_policy and policy:
        try:
            save_policy.write_text(attestation.as_policy(policy).to_toml(), encoding="utf-8")
        except OSError as error:
            raise click.ClickException(f"{save_policy}: {error.strerror}") from error
        click.echo(
            f"Saved {save_policy}. It pins what runs now: compare its values with those that the "
            "operator publishes before you rely on it.",
            err=True,
        )


def _with_session_key(client: Client) -> tuple[Attestation, str | None]:
    """Both from one connection, so that the key is that of the image and prices shown."""
    attestation = client.attest()
    if not (attestation.served and "sealed_billing" in attestation.served.document):
        return attestation, None
    response = client.request("GET", SESSION_KEY_PATH)
    attestation = response.attestation or attestation
    return attestation, read_session_key(response.body, attestation.leaf) if response.ok else None


def _first_sight(url: str, connection: Connection) -> Policy:
    """Pins what is there. It is saved only if a second connection passes every check under it."""
    try:
        with connection.client(url) as client:
            return client.attest().as_policy(Policy())
    except VerificationError as error:
        if not error.attestation.measurements:
            raise
        try:
            return error.attestation.as_policy(Policy())
        except ValueError:  # such as a digest of the wrong length
            raise error from None
