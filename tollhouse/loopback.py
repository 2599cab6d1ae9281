"""What the local servers share. They spend the user's credits, so they answer only the user."""

import asyncio
import hmac
import secrets
import signal
import socket
from collections.abc import Mapping

from tollhouse.client.sdks.requests import API_KEY_HEADERS


class Guard:
    """Keeps out the machine's other users, and any page in the user's browser."""

    def __init__(self, listener: socket.socket) -> None:
        address, port = listener.getsockname()[:2]
        host = f"[{address}]" if ":" in address else address
        self.url = f"http://{host}:{port}"
        self.secret = secrets.token_urlsafe(32)
        suffixes = (f":{port}", "") if port == 80 else (f":{port}",)
        self._hosts = {name + suffix for name in (host, "localhost") for suffix in suffixes}

    def objection(self, headers: Mapping[str, str], *, needs_secret: bool = True) -> str | None:
        host = headers.get("Host")
        if host not in self._hosts:  # as when another site's name is pointed at loopback
            return f"the address must be {self.url}"
        if headers.get("Origin", f"http://{host}") != f"http://{host}":
            return "no other site's page is answered"
        if needs_secret and not any(self._is_secret(headers.get(n, "")) for n in API_KEY_HEADERS):
            return "the key is missing or wrong"
        return None

    def _is_secret(self, value: str) -> bool:
        sent = value[7:] if value[:7].lower() == "bearer " else value
        return hmac.compare_digest(sent.strip().encode(errors="replace"), self.secret.encode())


def stop_signal() -> asyncio.Event:
    """Set by Ctrl-C or SIGTERM."""
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    return stopped
