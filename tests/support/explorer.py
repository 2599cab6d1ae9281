"""Calls through the Explorer's session, as its page orders them."""

import json

from tollhouse.explorer.listing import Order


def order_for(session, name, values=None, /, **changes):
    listed = session.watch.document
    [(index, price)] = [(n, t["price"]) for n, t in enumerate(listed["tools"]) if t["name"] == name]
    approved = price.get("max", price["credits"]) if price else 0
    usual = {"edition": listed["edition"], "tool": index, "approved": approved}
    return Order(**usual | {"arguments": json.dumps(values or {})} | changes)


async def finished(session, name, values=None, /, **changes):
    call = session.place(order_for(session, name, values, **changes))
    await call.task
    return call
