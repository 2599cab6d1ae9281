"""What both a caller's socket and an app's need."""

import contextlib
import socket
import struct

_LINGER_FOR_NO_TIME = struct.pack("ii", 1, 0)


def reset_on_close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_FOR_NO_TIME)
