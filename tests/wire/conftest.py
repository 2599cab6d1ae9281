import asyncio

import uvloop


def pytest_asyncio_loop_factories():
    """The manager runs on uvloop, and the client on whatever its user has."""
    return {"asyncio": asyncio.new_event_loop, "uvloop": uvloop.new_event_loop}
