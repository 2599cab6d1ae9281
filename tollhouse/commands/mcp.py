"""tollhouse mcp"""

import asyncio
import sys

import click

from tollhouse.bridge import Bridge, Stdio
from tollhouse.commands.display import printable
from tollhouse.commands.options import Connection, connection_options, max_price_option
from tollhouse.manifest.money import pounds
from tollhouse.wire.price import price_text


@click.command()
@click.argument("url")
@max_price_option
@click.option(
    "--budget",
    type=click.IntRange(0),
    metavar="CREDITS",
    help="The most to pay in all, until this process ends. Default: nothing.",
)
@connection_options
def command(url: str, max_price: int | None, budget: int | None, connection: Connection) -> None:
    """Offer the tools at URL to an MCP host, over stdin and stdout.

    It verifies the app, holds the token and approves prices within limits that the model cannot
    change. With no --budget, only free tools can be called.
    """
    if max_price and budget is None:
        raise click.UsageError("--max-price needs --budget, since a model can call without end")
    budget = budget or 0
    asyncio.run(_run(url, connection, budget if max_price is None else max_price, budget))


async def _run(url: str, connection: Connection, max_price: int, budget: int) -> None:
    async with connection.async_client(url) as client:
        bridge = Bridge(client, max_price, budget, _note)
        attestation, catalogue = await bridge.attest()
        evidence = "SIMULATED evidence" if attestation.simulated else attestation.tee
        _note(
            f"Verified {attestation.image_digest} ({evidence}); tools: {len(catalogue.tools)};"
            f" at most {price_text(max_price)} a call and {budget} ({pounds(budget)}) in all"
        )
        # Not sys.stdin, which Python could not close at exit while a thread is reading it.
        source = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
        await Stdio(bridge, source, sys.stdout.buffer).run()


def _note(text: str) -> None:
    click.echo(printable(text), err=True)
