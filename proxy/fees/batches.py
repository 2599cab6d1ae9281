"""Fees as a worker hands them in and the store keeps them. Part of the fee store's format.

A batch's events are JSON lines, compressed to a tenth by zlib. Each has `%d` where its `seq` goes,
and any other `%` doubled, so that one formatting numbers them all.
"""

import zlib

import msgspec

from tollhouse.proxy.core.holds import CAP_MARK
from tollhouse.proxy.core.messages import Fee, FeeBatch

_ENCODER, _DECODER = msgspec.json.Encoder(), msgspec.json.Decoder(list[Fee])


def batch_of(fees: list[Fee]) -> FeeBatch:
    by_payer: dict[str, int] = {}
    total = 0
    for fee in fees:
        credits, payer = fee.credits, fee.caller_sub
        total += credits
        by_payer[payer] = by_payer.get(payer, 0) + credits
        if fee.api_key:
            cap = CAP_MARK + fee.api_key
            by_payer[cap] = by_payer.get(cap, 0) + credits
    lines = b"\n" + _ENCODER.encode_lines(fees).replace(b"%", b"%%")
    events = zlib.compress(lines.replace(b"\n{", b'\n{"seq":%d,')[1:-1], 1)
    return FeeBatch(fees[0].app, len(fees), total, events, by_payer)


def numbered(events: bytes, held: range, wanted: range) -> bytes:
    """Of the events whose seqs are `held`, those `wanted`, with commas between."""
    lines = zlib.decompress(events)
    seqs = range(max(held.start, wanted.start), min(held.stop, wanted.stop))
    if seqs != held:
        lines = b"\n".join(lines.split(b"\n")[seqs.start - held.start : seqs.stop - held.start])
    return lines.replace(b"\n", b",") % tuple(seqs)


def unpack(events: bytes, held: range, wanted: range) -> list[Fee]:
    return _DECODER.decode(b"[%b]" % numbered(events, held, wanted))
