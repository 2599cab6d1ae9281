"""Redoes a receipt's sum, from the attested rates and, if the bundle has them, from the bodies."""

from tollhouse.attestation.bundle import Bundle, Exchange
from tollhouse.attestation.receipts import Receipt, ReceiptError
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.metering.events import Framing
from tollhouse.manifest.metering.reading import Reading, query_bytes
from tollhouse.manifest.model import Manifest
from tollhouse.manifest.price import Price
from tollhouse.manifest.served import read_served
from tollhouse.wire.price import Usage, usage_text


def redo_sum(bundle: Bundle, receipt: Receipt, manifest: Manifest | None = None) -> Price:
    """The price that gives the receipt's fee. Raises ReceiptError if there is none."""
    try:
        tools = (manifest or read_served(bundle.manifest).manifest).tools
    except ManifestError as error:
        raise ReceiptError(str(error)) from None
    prices = [tool.price for tool in tools if tool.name == receipt.tool and tool.price]
    price = next((each for each in prices if each.fee(receipt.usage) == receipt.credits), None)
    if price is None:
        due = f"{prices[0].fee(receipt.usage)} credits" if prices else "nothing"
        raise ReceiptError(f"the receipt is for {receipt.credits} credits; the rates give {due}")
    if bundle.exchange and receipt.usage:
        shown = _recount(price, bundle.exchange, receipt.framing)
        # A count may be lower: the app may have answered before the upload's end.
        if any(count > shown.get(unit, 0) for unit, count in receipt.usage.items()):
            stated = usage_text(receipt.usage)
            raise ReceiptError(f"the receipt says {stated}; the bodies show {usage_text(shown)}")
    return price


def _recount(price: Price, exchange: Exchange, framing: str | None) -> Usage:
    reading = Reading(price)
    try:
        reading.framing = Framing(framing or "")
    except ValueError:
        raise ReceiptError(f"the receipt's framing, {framing!r}, is unknown") from None
    reading.add_request_bytes(query_bytes(exchange.target) + len(exchange.request_body))
    # Of a key that comes twice, the quick way reads only the last. This one reads both.
    reading.scan_everything()
    reading.feed(exchange.response_body)
    reading.finish()
    if reading.failed:
        raise ReceiptError(f"the answer has a value at {price.failed_if}, so it was free")
    return reading.usage
