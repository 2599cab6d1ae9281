"""The hub's one rate limiter, so that a rate does not multiply with the workers."""

import time
from collections import OrderedDict

_MOST_CLIENTS = 100_000


class TokenBuckets:
    def __init__(self) -> None:
        self._buckets: OrderedDict[tuple[str, str], tuple[float, float]] = OrderedDict()

    async def allow(self, client: tuple[str, str], rps: float, burst: float) -> bool:
        now = time.monotonic()
        tokens, then = self._buckets.pop(client, (burst, now))
        tokens = min(burst, tokens + (now - then) * rps)
        allowed = tokens >= 1
        self._buckets[client] = tokens - allowed, now
        if len(self._buckets) > _MOST_CLIENTS:
            self._buckets.popitem(last=False)
        return allowed
