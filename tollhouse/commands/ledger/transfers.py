"""The ledger's commands that move credit or change a setting."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import click

from tollhouse.commands.ledger.opening import open_ledger
from tollhouse.commands.ledger.output import json_option, print_json
from tollhouse.ledger import Ledger, Transfer
from tollhouse.manifest.money import pounds
from tollhouse.wire.printable import printable

group = click.Group()


def transfer_command(
    name: str, *, create: bool = False
) -> Callable[[Callable[..., Transfer]], click.Command]:
    def decorate(function: Callable[..., Transfer]) -> click.Command:
        @group.command(name)
        @click.option("--key", help="Idempotency key: with the same one again, nothing moves.")
        @click.option("--note", help="Shown on the account's statement.")
        @json_option
        @functools.wraps(function)
        def run(as_json: bool, **arguments: Any) -> None:
            with open_ledger(create=create) as ledger:
                transfer = function(ledger, **arguments)
            if as_json:
                print_json(dataclasses.asdict(transfer))
            else:
                click.echo(_describe(transfer))

        return run

    return decorate


def _describe(transfer: Transfer) -> str:
    opened = f" This opened a new account, {transfer.account!r}." if transfer.opened else ""
    return printable(
        f"{'Already done, as transaction' if transfer.repeated else 'Transaction'} "
        f"{transfer.transaction}: {transfer.kind}, {transfer.credits:,} credits "
        f"({pounds(transfer.credits)}). The balance of {transfer.account} is {transfer.balance:,}."
        f"{opened}"
    )


@transfer_command("topup", create=True)
@click.argument("account")
@click.argument("credits", type=int)
def topup(ledger: Ledger, account: str, credits: int, **details: Any) -> Transfer:
    """Add credit to an account. 1,000,000 credits are £1."""
    return ledger.topup(account, credits, **details)


@transfer_command("refund")
@click.argument("call_id")
def refund(ledger: Ledger, call_id: str, **details: Any) -> Transfer:
    """Return a call's fee to its payer."""
    return ledger.refund(call_id, **details)


@transfer_command("bill")
@click.argument("account")
@click.argument("credits", type=int)
def bill(ledger: Ledger, account: str, credits: int, **details: Any) -> Transfer:
    """Charge for compute, from earnings first."""
    return ledger.bill(account, credits, **details)


@transfer_command("reverse")
@click.argument("transaction", type=int)
def reverse(ledger: Ledger, transaction: int, **details: Any) -> Transfer:
    """Correct a mistaken top-up or bill."""
    return ledger.reverse(transaction, **details)


@transfer_command("invoice")
@click.argument("account")
@click.argument("credits", type=int)
def invoice(ledger: Ledger, account: str, credits: int, **details: Any) -> Transfer:
    """Issue an invoice to cash out earnings.

    Its number is the transaction's. End it with `paid` or `void`.
    """
    return ledger.invoice(account, credits, **details)


@transfer_command("paid")
@click.argument("number", metavar="INVOICE", type=int)
def paid(ledger: Ledger, number: int, **details: Any) -> Transfer:
    """Record that an invoice has been paid."""
    return ledger.pay_invoice(number, **details)


@transfer_command("void")
@click.argument("number", metavar="INVOICE", type=int)
def void(ledger: Ledger, number: int, **details: Any) -> Transfer:
    """Cancel an invoice, and return its earnings."""
    return ledger.void_invoice(number, **details)


@group.command()
@click.argument("account", required=False)
@click.argument("credits", type=int, required=False)
@click.option(
    "--default",
    type=int,
    metavar="CREDITS",
    help="Set it for every payer without their own, even one who has no account.",
)
@click.option("--reset", is_flag=True, help="Let ACCOUNT follow the default again.")
def overdraft(account: str | None, credits: int | None, default: int | None, reset: bool) -> None:
    """Set how far into debt managers let a payer go."""
    if [credits is not None, default is not None, reset].count(True) != 1 or (
        (account is None) == (default is None)
    ):
        raise click.UsageError("give ACCOUNT CREDITS, or ACCOUNT --reset, or --default CREDITS")
    with open_ledger(create=True) as ledger:
        if account is not None:
            ledger.set_overdraft(account, credits)
            who, limit = account, ledger.balance(account).overdraft
        else:
            who, limit = "A payer with no overdraft of their own", default or 0
            ledger.set_default_overdraft(limit)
    click.echo(printable(f"{who} may owe up to {limit:,} credits ({pounds(limit)})."))


@group.command()
@click.argument("app")
@click.option("--owner", required=True, metavar="ACCOUNT", help="Who earns the app's fees.")
@click.option("--manager", required=True, metavar="URL", help="The manager that runs it.")
@click.option("--issuer", required=True, metavar="URL", help="The issuer of its callers' tokens.")
@click.option("--replace", is_flag=True, help="Change the owner or issuer, for later fees.")
@click.option(
    "--same-accounts",
    is_flag=True,
    help="This issuer's subjects are the same people as the first issuer's.",
)
def register(app: str, **details: Any) -> None:
    """Let a manager bill an issuer's users for an app."""
    with open_ledger(create=True) as ledger:
        done = ledger.register(app, **details)
        waiting = ledger.parked_count()
    click.echo(printable(f"Fees for {done.app} on {done.manager} go to {done.owner}."))
    if done.qualified:
        naming = f"Its callers' accounts are named {done.account_of('SUBJECT')}"
        click.echo(printable(f"{naming}, as this is not the ledger's first issuer."), err=True)
    if waiting:
        click.echo(f"Parked events: {waiting:,}. `retry` tries them again.", err=True)
