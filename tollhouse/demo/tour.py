"""Follows one paid call from its refusal to its receipt, and says what happens at each step."""

import http.client
import json
import shlex
import ssl
import sys
import textwrap
from pathlib import Path

import click

from tollhouse.client.public import Client, Consent, Response, verify_bundle
from tollhouse.demo.stage import PAYER, DemoError, Stage
from tollhouse.manifest.money import in_both_units
from tollhouse.wire.price import price_text

TEXT = (
    "A tollhouse stands where a road begins. Travellers read the toll on the board, and pay the"
    " toll before the gate opens. The keeper likes tea."
)


def step(title: str, *lines: str) -> None:
    click.secho(f"\n{title}", bold=True)
    for line in lines:
        click.echo(textwrap.indent(line, "  "))


def tour(stage: Stage) -> None:
    with stage.client(stage.url, stage.payer_token) as client:
        _attest(client)
        _refusal(stage)
        consent = Consent(max_price=5000)
        paid = client.call("summarise", {"text": TEXT}, consent=consent, receipt=True)
        step("3. The caller approves that exact price", *_outcome(paid))
        failed = client.call("summarise", {"text": ""}, consent=consent)
        step("4. An approved call that fails costs nothing", *_outcome(failed))
    with stage.client(stage.management_url, stage.operator_token) as platform:
        fees = platform.request("GET", "/api/v1/api-fees").json()["api_fees"]
    step(f"5. The platform pulls the fees, and finds {len(fees)}", *map(json.dumps, fees))
    _receipt(paid)


def _attest(client: Client) -> None:
    attested = client.attest()
    prices = [
        f"{tool.name}: {tool.price.text if tool.price else 'free'}" for tool in attested.tools
    ]
    step(
        "1. The client checks who is enforcing the prices",
        *(f"{check.outcome:<12}{check.name}" for check in attested.checks),
        *(f"Attested price of {price}" for price in prices),
        "The evidence is SIMULATED: there is no TEE here, so it proves nothing about this machine.",
    )


def _refusal(stage: Stage) -> None:
    """The verifying client knows the price beforehand, so a plain one shows the 402."""
    tls = ssl.create_default_context(cafile=stage.ca)
    connection = http.client.HTTPSConnection("localhost", stage.port, context=tls)
    headers = {"Authorization": f"Bearer {stage.payer_token.read_text()}"}
    connection.request("POST", "/summarise", json.dumps({"text": TEXT}), headers)
    answer = connection.getresponse()
    step(
        "2. A call without approval is refused",
        f"{answer.status}  X-Billing-Price: {answer.headers['X-Billing-Price']}",
        json.load(answer)["error"],
    )
    connection.close()


def _outcome(answer: Response) -> tuple[str, str]:
    charged = answer.headers.get("X-Billing-Charged")
    charge = f"X-Billing-Charged: {charged}" if charged else "nothing charged"
    return f"{answer.status}  {charge}", answer.text.strip()


def _receipt(paid: Response) -> None:
    if paid.bundle is None:
        raise DemoError("the paid call came with no receipt")
    receipt = verify_bundle(paid.bundle, allow_simulated=True)
    step(
        "6. The payer checks the receipt, offline",
        f"Verified receipt: {receipt.payer} paid {in_both_units(receipt.credits)}"
        f" for {receipt.tool}, call {receipt.call_id}",
    )


def invite(stage: Stage, accounts_url: str | None) -> None:
    """Commands to paste into another terminal."""
    program = Path(sys.executable).with_name("tollhouse")
    tollhouse = shlex.quote(str(program)) if program.exists() else "tollhouse"
    files = stage.ca, stage.payer_token, stage.operator_token, stage.shop_token, stage.ledger
    ca, payer, operator, shop, ledger = (shlex.quote(str(path)) for path in files)
    curl = f"curl -si --cacert {ca}"
    data = shlex.quote(json.dumps({"text": "Tolls are paid at the gate. Then the gate opens."}))
    call = f'{curl} {stage.url}/summarise -H "Authorization: Bearer $(cat {payer})" -d {data}'
    trusting = f"--ca {ca} --allow-simulated --token-file"
    step("Be refused, then pay", call, f"{call} -H 'X-Billing-Approved: {price_text(5000)}'")
    if accounts_url:
        payment = shlex.quote(json.dumps({"account": PAYER, "credits": 500_000}))
        headers = f'-H "Authorization: Bearer $(cat {shop})" -H "Idempotency-Key: payment-2"'
        step("Top up", f"curl -s {accounts_url}/v1/topups {headers} -d {payment}")
        step("See every balance", f"{tollhouse} ledger --db {ledger} balances")
    else:
        feed = f"{stage.management_url}/api/v1/api-fees"
        step("Pull the fees", f'{curl} {feed} -H "Authorization: Bearer $(cat {operator})"')
    step("Open the Explorer in a browser", f"{tollhouse} explore {stage.url} {trusting} {payer}")
    step(
        "Give an MCP host this command",
        f"{tollhouse} mcp {stage.url} --max-price 5000 --budget 50000 {trusting} {payer}",
    )
    if accounts_url:
        step("Open the account page, and sign in as the payer or the developer", accounts_url)
    click.echo("\nServing until Ctrl-C.")
