"""The `tollhouse` command."""

import importlib

import click

# Each is a module of tollhouse.commands that defines `command`.
COMMANDS = (
    "attest",
    "browser-client",
    "call",
    "connect",
    "demo",
    "evidence",
    "explore",
    "ledger",
    "login",
    "logout",
    "manifest",
    "mcp",
    "receipt",
    "release",
    "serve",
    "token",
    "tools",
    "wasm",
)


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


def _version(ctx: click.Context) -> str:
    from importlib.metadata import version

    from tollhouse.runtime import describe_runtime

    return f"{ctx.info_name}, version {version('tollhouse')} ({describe_runtime()})"


@click.group(cls=LazyGroup)
@click.custom_version_option(_version)
def main() -> None:
    """The front door of a confidential VM, for AI tools that charge by the call."""
