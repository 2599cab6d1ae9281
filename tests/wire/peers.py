"""A TlsTransport on one socket of a pair, and on the other a peer that controls every byte."""

import asyncio
import contextlib
import fcntl
import socket
import ssl
import struct
import sys
import termios

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from OpenSSL import SSL

from tollhouse.attestation.authority import Authority
from tollhouse.wire.tls import TlsTransport, new_context

_BUFFER_BYTES = 128 * 1024  # fixed, or the kernel would grow it to many megabytes


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0)


async def some_turns():
    """Enough for the loop to do whatever is ready."""
    for _ in range(20):
        await asyncio.sleep(0)


class Contexts:
    """For each role, the transport's context and the peer's, which is the standard library's."""

    def __init__(self, folder):
        identity = Authority.create()
        (folder / "both.pem").write_bytes(identity.cert_pem + identity.key_pem)
        self.ours = {"server": new_context(), "client": new_context()}
        self.ours["server"].use_certificate(x509.load_pem_x509_certificate(identity.cert_pem))
        self.ours["server"].use_privatekey(load_pem_private_key(identity.key_pem, None))
        self.theirs = {
            "server": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            "client": ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        }
        self.theirs["server"].check_hostname = False
        self.theirs["server"].verify_mode = ssl.CERT_NONE
        self.theirs["client"].load_cert_chain(folder / "both.pem")


def socket_pair():
    """Over TCP, since Unix sockets have neither resets nor TCP's options."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pair = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for sock in pair:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            sock.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)
    return pair


class Heard(asyncio.Protocol):
    """Notes what the transport tells it."""

    def __init__(self):
        self.events = []  # all but data
        self.pieces = []
        self.error = None

    @property
    def data(self):
        return b"".join(self.pieces)

    def connection_made(self, transport):
        self.events.append("made")

    def data_received(self, data):
        self.pieces.append(data)  # not copied, so a view of a buffer that is used again would show

    def eof_received(self):
        self.events.append("eof")

    def pause_writing(self):
        self.events.append("pause")

    def resume_writing(self):
        self.events.append("resume")

    def connection_lost(self, error):
        self.events.append("lost")
        self.error = error

    async def lost(self):
        await until(lambda: "lost" in self.events)
        await some_turns()
        return self.error


class Peer:
    """`role` is the transport's. `cut()` gives the size of each piece that the peer sends."""

    def __init__(self, contexts, role, cut=lambda: sys.maxsize):
        self._cut = cut
        self._ours, self.sock = socket_pair()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.tls = contexts.theirs[role].wrap_bio(
            self._incoming, self._outgoing, server_side=role == "client"
        )
        self.received = bytearray()
        tls = SSL.Connection(contexts.ours[role], self._ours)
        tls.set_accept_state() if role == "server" else tls.set_connect_state()
        self.heard = Heard()
        self.transport = TlsTransport(self._ours, tls, self.heard)

    async def handshake(self, then=()):
        """`then` are messages that go with the peer's last bytes of the handshake."""
        while not self._step_handshake():
            await self.send(self.records())
            self._incoming.write(await self._read_raw())
        await self.send(self.records(*then))
        await until(lambda: self.heard.events)
        return self

    def _step_handshake(self):
        with contextlib.suppress(ssl.SSLWantReadError):
            self.tls.do_handshake()
            return True
        return False

    def records(self, *messages):
        """The bytes that carry these messages, and whatever else the peer has yet to send."""
        for message in messages:
            self.tls.write(message)
        return self._outgoing.read()

    def close_notify(self):
        with contextlib.suppress(ssl.SSLWantReadError):
            self.tls.unwrap()
        return self._outgoing.read()

    async def send(self, raw):
        """The transport, if it is reading, takes each piece before the next is sent."""
        rest = memoryview(raw)
        while rest:
            size = self._cut()
            await asyncio.get_running_loop().sock_sendall(self.sock, rest[:size])
            await until(lambda: not (self.transport.is_reading() and self.unread()))
            rest = rest[size:]

    def unread(self):
        """How many bytes wait in the transport's socket."""
        return int.from_bytes(fcntl.ioctl(self._ours, termios.FIONREAD, bytes(4)), sys.byteorder)

    async def _read_raw(self):
        async with asyncio.timeout(30):
            return await asyncio.get_running_loop().sock_recv(self.sock, min(self._cut(), 1 << 16))

    async def receive(self, size=sys.maxsize):
        """Until `received` has this size. If the stream ends first, says how."""
        while len(self.received) < size:
            try:
                if not (piece := self.tls.read(1 << 16)):
                    return "close_notify"
                self.received += piece
            except ssl.SSLWantReadError:
                try:
                    if not (raw := await self._read_raw()):
                        return "cut"
                except ConnectionResetError:
                    return "reset"
                self._incoming.write(raw)
                await asyncio.sleep(0)
        return None

    def reset(self):
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.sock.close()

    def close(self):
        self.transport.abort()
        self.sock.close()
