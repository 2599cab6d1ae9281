"""A transport like asyncio's that runs pyOpenSSL on a socket, because `ssl` has no exporter."""

import asyncio
import contextlib
import select
import socket
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Final, Protocol

from cryptography.hazmat.bindings.openssl.binding import Binding
from OpenSSL import SSL

from tollhouse.wire.sockets import reset_on_close

RECORD_BYTES: Final = 16384  # the most that one TLS record carries
_RECORDS_A_TURN: Final = 16  # then other connections get their turn
# Many uploads at once divide this many. A small call takes several turns, so each must be short.
_RECORDS_FOR_ALL: Final = 56
_PEER_CLOSED: Final = getattr(select, "POLLRDHUP", select.POLLHUP)  # only Linux has the first
_CORK: Final = getattr(socket, "TCP_CORK", None)  # likewise
# Post-quantum first, then the cheap curves. P-384 costs ten times as much, so it is a last resort.
_GROUPS: Final = b"*X25519MLKEM768/*X25519:P-256/P-384"

# pyOpenSSL's `recv` and `send` cost more than the cryptography of a small call, so records go
# through its binding, and only failures through its wrapper. Its version is pinned.
_openssl, _ffi = Binding.lib, Binding.ffi
_ssl_read: Final[Callable[..., int]] = _openssl.SSL_read
_ssl_write: Final[Callable[..., int]] = _openssl.SSL_write


class _Scratch:
    """Where one event loop decrypts to."""

    def __init__(self) -> None:
        buffer = _ffi.new("char[]", RECORD_BYTES * _RECORDS_A_TURN)
        self.parts = buffer, _ffi.buffer(buffer)
        self._turn = 0.0
        self._readers = self._last_readers = 0

    def most_bytes(self, now: float) -> int:
        """For one connection's long read. uvloop's time stands still during a turn."""
        if now != self._turn:
            self._turn, self._last_readers, self._readers = now, self._readers, 0
        self._readers += 1
        share = _RECORDS_FOR_ALL // max(self._readers, self._last_readers)
        return RECORD_BYTES * min(share, _RECORDS_A_TURN)


_of_thread = threading.local()


class Receiver(Protocol):
    """What a transport calls of an `asyncio.Protocol`."""

    def connection_made(self, transport: Any, /) -> None: ...

    def data_received(self, data: bytes, /) -> None: ...

    def eof_received(self) -> object: ...

    def pause_writing(self) -> None: ...

    def resume_writing(self) -> None: ...

    def connection_lost(self, error: Exception | None, /) -> None: ...


def new_context() -> SSL.Context:
    """TLS 1.3 with no resumption, since a resumed handshake shows no current leaf."""
    context = SSL.Context(SSL.TLS_METHOD)
    context.set_min_proto_version(SSL.TLS1_3_VERSION)
    context.set_tls13_ciphersuites(
        b"TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"
    )
    if not _openssl.SSL_CTX_set1_curves_list(context._context, _GROUPS):
        raise RuntimeError("this OpenSSL lacks a key exchange that Tollhouse needs")
    context.set_options(SSL.OP_NO_TICKET | SSL.OP_CIPHER_SERVER_PREFERENCE)
    context.set_session_cache_mode(SSL.SESS_CACHE_OFF)
    context.set_mode(SSL.MODE_RELEASE_BUFFERS)
    # One call then writes many records, which saves a trip through Python for each.
    context.clear_mode(_openssl.SSL_MODE_ENABLE_PARTIAL_WRITE)
    return context


class TlsTransport:
    """Either end of a TLS connection, on a connected non-blocking socket that it then owns.

    `tls` wraps the same socket, in the accept or the connect state. The protocol hears
    `connection_made` after the handshake, and `connection_lost` even if the handshake fails: with
    None for a clean close, or else an error. It is told to pause writing as soon as any byte is
    unsent, so "not paused" means that the kernel has everything.
    """

    def __init__(
        self,
        sock: socket.socket,
        tls: SSL.Connection,
        protocol: Receiver,
        accepted: bool = False,
    ) -> None:
        self.tls = tls
        self.blocked_since: float | None = None  # when the peer last took bytes, if any are unsent
        self._loop = asyncio.get_running_loop()
        self._ssl = tls._ssl
        if not hasattr(_of_thread, "scratch"):
            _of_thread.scratch = _Scratch()
        self._scratch: _Scratch = _of_thread.scratch
        self._buffer, self._buffer_view = self._scratch.parts
        self._socket = sock
        self._descriptor = sock.fileno()
        self._protocol = protocol
        self._unsent: deque[bytes] = deque()
        self._reading = False
        self._awaiting_room = False
        self._closing = False
        self._closed = False
        self._lingering = False
        self.established = False
        self.resume_reading()
        if not accepted:  # a peer that never speaks then costs none of OpenSSL's buffers
            self._loop.call_soon(self._handshake)

    def _handshake(self) -> None:
        if self._closed or self.established:
            return
        self._await_room(None)
        try:
            self.tls.do_handshake()
        except SSL.WantReadError:
            pass
        except SSL.WantWriteError:
            self._await_room(self._handshake)
        except SSL.Error as error:
            self._finish(error.with_traceback(None))
        else:
            self.established = True
            self._protocol.connection_made(self)

    def _await_room(self, then: Callable[[], None] | None) -> None:
        if then:
            self._loop.add_writer(self._descriptor, then)
        elif self._awaiting_room:
            self._loop.remove_writer(self._descriptor)
        self._awaiting_room = then is not None

    def _readable(self) -> None:
        if not self.established:
            self._handshake()
            return
        # OpenSSL reads no further than the record that it returns, so whatever is left keeps the
        # socket readable. A full record suggests that more follow.
        size = last = _ssl_read(self._ssl, self._buffer, RECORD_BYTES)
        if 0 < size < RECORD_BYTES:
            self._protocol.data_received(self._buffer_view[:size])
            return
        most = self._scratch.most_bytes(self._loop.time())
        while last == RECORD_BYTES and size < most:
            last = _ssl_read(self._ssl, self._buffer + size, RECORD_BYTES)
            size += max(last, 0)
        failure = None if last > 0 else self._failure(last)
        if size > 0:
            self._protocol.data_received(self._buffer_view[:size])
        if failure is None:
            return
        if isinstance(failure, SSL.ZeroReturnError):
            self._protocol.eof_received()
            self._finish(None)
        else:
            self._finish(failure)

    def _failure(self, result: int) -> SSL.Error | None:
        """Why a read or write did not succeed, or None if it must only wait for the socket."""
        try:
            self.tls._raise_ssl_error(self._ssl, result)
        except (SSL.WantReadError, SSL.WantWriteError):
            pass
        except SSL.Error as error:
            return error.with_traceback(None)
        return None

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if data:
            self._write(bytes(data))

    def write_now(self, data: bytes) -> bool:
        """Whether the kernel has it all. That stays so even if the peer then leaves at once."""
        if not self._reading:  # a write would seem to succeed even if the peer had left
            self.notice_hang_up()
        if data:
            self._write(data)
        return self.blocked_since is None and not self._closing

    def _write(self, data: bytes) -> None:
        if self._closing:
            return
        if self._unsent:
            self._unsent.append(data)
        elif not self._send(data) and not self._closed:
            self._unsent.append(data)
            self.blocked_since = self._loop.time()
            self._await_room(self._flush)
            self._protocol.pause_writing()

    def _send(self, data: bytes) -> bool:
        """Whether all was sent. If not, OpenSSL remembers how far it got in these same bytes."""
        size = len(data)
        cork = _CORK if size > 2 * RECORD_BYTES else None  # or each record leaves by itself
        if cork:
            self._socket.setsockopt(socket.IPPROTO_TCP, cork, 1)
        result = _ssl_write(self._ssl, data, size)
        if result <= 0 and (failure := self._failure(result)):
            self._finish(failure)
        elif cork:
            self._socket.setsockopt(socket.IPPROTO_TCP, cork, 0)
        return result > 0

    def _flush(self) -> None:
        self.blocked_since = self._loop.time()
        while self._unsent:
            if not self._send(self._unsent[0]):
                return
            self._unsent.popleft()
        self.blocked_since = None
        self._await_room(None)
        self._protocol.resume_writing()
        if self._closing:
            self._say_goodbye()

    def pause_reading(self) -> None:
        if self._reading:
            self._reading = False
            self._loop.remove_reader(self._descriptor)

    def resume_reading(self) -> None:
        if not self._reading and not self._closing:
            self._reading = True
            self._loop.add_reader(self._descriptor, self._readable)

    def notice_hang_up(self) -> None:
        """Nothing else would while reading is paused, or after a reset behind unread bytes.

        On a reset, uvloop lets us read once more and then stops watching the socket.
        """
        if not self._closing:
            watch = select.poll()
            watch.register(self._descriptor, _PEER_CLOSED)
            if watch.poll(0):
                self._finish(ConnectionResetError())

    def is_reading(self) -> bool:
        return self._reading

    def is_closing(self) -> bool:
        return self._closing

    def get_write_buffer_size(self) -> int:
        return sum(map(len, self._unsent))

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._socket if name == "socket" else default

    def close(self) -> None:
        if not self._closing:
            self._closing = True
            self.pause_reading()
            if not self._unsent:
                self._say_goodbye()

    def linger(self) -> None:
        """Closes our half, and discards input until the peer closes or `abort` is called.

        Closing a socket that has unread input resets it, which can destroy the answer in transit.
        """
        self._lingering = True
        self.close()

    def abort(self) -> None:
        """Closes with no close_notify, so that the peer can tell that the stream was cut."""
        self._finish(ConnectionAbortedError())

    def reset(self) -> None:
        """Aborts, and makes the kernel drop what it has not delivered."""
        reset_on_close(self._socket)
        self.abort()

    def _say_goodbye(self) -> None:
        if self._closed:
            return
        self._await_room(None)
        with contextlib.suppress(SSL.Error, OSError):
            try:
                self.tls.shutdown()
            except SSL.WantWriteError:
                self.blocked_since = self._loop.time()
                self._await_room(self._say_goodbye)
                return
            self.blocked_since = None
            if self._lingering:
                self._socket.shutdown(socket.SHUT_WR)
                self._loop.add_reader(self._descriptor, self._discard)
                return
        self._finish(None)

    def _discard(self) -> None:
        try:
            if self._socket.recv(RECORD_BYTES * _RECORDS_A_TURN):
                return
        except BlockingIOError:
            return
        except OSError:
            pass
        self._finish(None)

    def _finish(self, error: Exception | None) -> None:
        if self._closed:
            return
        self._closing = self._closed = True
        self._unsent.clear()
        # The thread's error queue is shared, and must not blame the next connection.
        _openssl.ERR_clear_error()
        if self._reading or self._lingering:
            self._reading = False
            self._loop.remove_reader(self._descriptor)
        self._await_room(None)
        self._socket.close()
        self._loop.call_soon(self._protocol.connection_lost, error)
        self._protocol = asyncio.Protocol()  # so that no cycle keeps OpenSSL's memory
