"""One worker's shares of connections, and of the memory that their calls hold."""

import resource

from tollhouse.proxy.config.settings import Limits
from tollhouse.proxy.core.errors import Refusal, retry_after
from tollhouse.proxy.core.shares.holdings import Holdings

_LEAST_HANDSHAKES = 64
_DESCRIPTORS_A_CALL = 3  # the caller's, the app's, and one towards handshakes and the reserve


class ConnectionShares:
    def __init__(self, limits: Limits) -> None:
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        most = min(limits.connections, descriptors // _DESCRIPTORS_A_CALL)
        # Until its hello names an app, a socket takes nothing from those that have.
        self.handshakes = Holdings("handshakes", max(most // 4, _LEAST_HANDSHAKES), _too_many_calls)
        self.connections = Holdings("connections", most, _too_many_calls)
        self.memory = Holdings("buffered_bytes", limits.buffered_bytes, _too_much_memory)


def _too_many_calls() -> Refusal:
    message = "the connections are all in use, and this caller has most of them: retry shortly"
    return Refusal(503, "too_many_calls", message, retry_after(1))


def _too_much_memory() -> Refusal:
    message = "the buffers are all in use, and this caller has most of them: retry shortly"
    return Refusal(503, "app_busy", message, retry_after(1))
