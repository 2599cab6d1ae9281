"""The `tollhouse` command."""

import atexit
import gc
import importlib

import click

# Each is a module of tollhouse.commands that defines `command`. Its summary is here, so that the
# list of commands needs none of their imports.
COMMANDS = {
    "attest": "Verify what runs at a URL.",
    "browser-client": "Print the sealed client for browsers.",
    "call": "Call a tool, and pay for it.",
    "connect": "Give any SDK a local URL that leads to an app.",
    "demo": "Follow a paid call from 402 to the ledger.",
    "evidence": "Check a saved quote or report.",
    "explore": "Try an app's tools on a local page.",
    "ledger": "Settle fees into credit, and keep the accounts.",
    "login": "Log in at an issuer, or list your logins.",
    "logout": "Forget a login, and have it revoked.",
    "manifest": "Write or check an app's manifest.",
    "mcp": "Offer an app's tools to an MCP host.",
    "receipt": "Check proof of a charge.",
    "release": "Sign which VMs, apps and prices are yours.",
    "serve": "Run the manager.",
    "token": "Print a fresh token of a login.",
    "tools": "List an app's tools, with their attested prices.",
    "wasm": "Prepare a WebAssembly component.",
}


class LazyGroup(click.Group):
    """Imports only the command that runs, which keeps the client and ledger out of `serve`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = f"tollhouse.commands.{cmd_name.replace('-', '_')}"
        command: click.Command = importlib.import_module(module).command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


def _version(ctx: click.Context) -> str:
    from importlib.metadata import version

    from tollhouse.runtime import describe_runtime

    return f"{ctx.info_name}, version {version('tollhouse')} ({describe_runtime()})"


@click.group(cls=LazyGroup)
@click.custom_version_option(_version)
def main() -> None:
    """The front door of a confidential VM, for AI tools that charge by the call."""


def run() -> None:
    """`main`, as a process of its own."""
    # Imports make many objects and no garbage, and at the exit nothing is worth collecting.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    main(prog_name="tollhouse")
