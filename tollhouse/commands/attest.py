"""tollhouse attest"""

import ipaddress
from pathlib import Path

import click

from tollhouse.attestation.checks import host_names
from tollhouse.attestation.policy import Policy
from tollhouse.attestation.report import Report, VerificationError
from tollhouse.attestation.sealed.session_key import SESSION_KEY_PATH, read_session_key
from tollhouse.client.attestation import Attestation
from tollhouse.client.blocking import Client
from tollhouse.commands.display import echo_report, showing_failure
from tollhouse.commands.options import NEW_FILE, Connection, connection_options, json_option


@click.command()
@click.argument("url")
@click.option("--save-policy", type=NEW_FILE, help="Write a policy that pins what was seen.")
@click.option("--platform", is_flag=True, help="Save a policy for the management API, not an app.")
@json_option
@connection_options
def command(
    url: str, save_policy: Path | None, platform: bool, as_json: bool, connection: Connection
) -> None:
    """Verify what runs at URL, and show each check."""
    with showing_failure(as_json):
        given = connection.settings["policy"]
        policy = Policy.load(given) if isinstance(given, Path) else None
        if save_policy and policy and policy.publisher:
            raise click.UsageError(
                f"{given} pins a publisher, and saved pins would refuse their next release"
            )
        if save_policy and (policy is None or _lacks_firmware(policy)):
            policy = _first_sight(url, connection, policy)
        with connection.client(url, policy=policy, token=None) as client:
            attestation, session_key = _with_session_key(client)
    echo_report(attestation, as_json, {"session_key": session_key} if session_key else {})
    if save_policy and policy:
        _check_subject(attestation, platform)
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


def _lacks_firmware(policy: Policy) -> bool:
    """As does the policy of an image's build, which cannot know where it will run."""
    return bool(policy.boot) and not policy.pins_hardware


def _first_sight(url: str, connection: Connection, given: Policy | None) -> Policy:
    """Pins what is there. It is saved only if a second connection passes every check under it."""

    def pinning(report: Report) -> Policy:
        return report.pinning_vm(given) if given else report.as_policy(Policy())

    try:
        with connection.client(url, policy=given, token=None) as client:
            return pinning(client.attest())
    except VerificationError as error:
        if not error.attestation.measurements:
            raise
        try:
            return pinning(error.attestation)
        except ValueError:  # such as a digest of the wrong length
            raise error from None


def _check_subject(attestation: Attestation, platform: bool) -> None:
    """The platform answers under any name that is no app's, such as a mistyped one."""
    host = str(attestation.presented.host)
    if attestation.served:
        if platform:
            raise click.ClickException(f"{host} is an app, not the management API; nothing saved")
    elif not (platform or _names_platform(host, attestation)):
        raise click.ClickException(
            f"no app is loaded at {host}, so the management API answered; nothing saved. Check "
            "the name, or add --platform if you want a policy for the management API"
        )


def _names_platform(host: str, attestation: Attestation) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        # Every platform leaf names localhost, for as long as no app does.
        return host != "localhost" and host in host_names(attestation.leaf)
    return True
