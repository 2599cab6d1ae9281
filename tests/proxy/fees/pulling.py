async def pulled(store, limit):
    return b"".join([piece async for piece in await store.pull(None, 0, limit)])
