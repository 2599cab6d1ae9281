"""What all of our sockets need, on either side of the trust boundary."""

import contextlib
import ipaddress
import socket
import struct

_LINGER_FOR_NO_TIME = struct.pack("ii", 1, 0)


def reset_on_close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_FOR_NO_TIME)


def client_of(address: str) -> str:
    """Who counts as one address. One IPv6 host commands a whole /64."""
    if ":" not in address:
        return address
    parsed = ipaddress.IPv6Address(address)
    return str(parsed.ipv4_mapped or parsed.packed[:8].hex())
