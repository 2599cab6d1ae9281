"""tollhouse tools"""

import textwrap

import click

from tollhouse.commands.display import echo_json
from tollhouse.commands.options import Connection, connection_options, json_option
from tollhouse.commands.tool_table import echo_tools
from tollhouse.manifest.model import Tool


@click.command()
@click.argument("url")
@json_option
@connection_options
def command(url: str, as_json: bool, connection: Connection) -> None:
    """List the tools at URL, with their attested prices."""
    with connection.client(url, token=None) as client:
        served = client.attest().served
    if served is None:
        raise click.ClickException(
            "this is a manager's management API, which has no tools; use an app's host name"
        )
    if as_json:
        echo_json(served.document)
        return
    echo_tools(("TOOL", "ROUTE", "PRICE", "ACCESS", "DESCRIPTION"), served.manifest.tools, _row)


def _row(tool: Tool) -> tuple[str, ...]:
    price = tool.price.limit if tool.price else "free"
    return (
        tool.name,
        f"{tool.method or 'POST'} {tool.endpoint}" if tool.endpoint else "-",
        price + (", free with a wallet" if tool.price and tool.price.free_for_wallet else ""),
        tool.access.rule if tool.access else "public",
        textwrap.shorten(tool.description[:400], 72, placeholder="…"),
    )
