"""A TLS server whose script decides every byte, record and packet."""

import contextlib
import socket
import struct
import threading

from OpenSSL import SSL

from tests.support.stand_in import Enclave


class Peer:
    """The server's end of one connection."""

    def __init__(self, sock, enclave):
        self.sock = sock
        self._received = b""
        self._tls = SSL.Connection(SSL.Context(SSL.TLS_METHOD))
        self._tls.use_certificate(enclave.leaf)
        self._tls.use_privatekey(enclave.key)
        self._tls.set_accept_state()

    def read_until(self, end=b"\r\n\r\n"):
        while end not in self._received:
            try:
                self._received += self._tls.recv(16384)
            except SSL.WantReadError:
                self.sock.sendall(self._output())
                if not (data := self.sock.recv(16384)):
                    raise ConnectionError("the client hung up") from None
                self._tls.bio_write(data)
        found, _, self._received = self._received.partition(end)
        return found

    def encrypted(self, *records):
        for record in records:
            self._tls.sendall(record)
        return self._output()

    def send(self, *records):
        self.sock.sendall(self.encrypted(*records))

    def close_cleanly(self):
        self._tls.shutdown()
        self.sock.sendall(self._output())
        self.cut()

    def cut(self):
        self.sock.shutdown(socket.SHUT_WR)

    def reset(self):
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.sock.close()

    def wait_for_hang_up(self):
        while self.sock.recv(1 << 16):
            pass

    def _output(self):
        pieces = []
        with contextlib.suppress(SSL.WantReadError):
            while True:
                pieces.append(self._tls.bio_read(1 << 16))
        return b"".join(pieces)


class RawServer:
    """Runs `script(peer)` on its one connection, once the first request's head has arrived."""

    def __init__(self, script):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.finished = threading.Event()
        threading.Thread(target=self._serve, args=(script,), daemon=True).start()

    def _serve(self, script):
        with self._listener:
            sock, _ = self._listener.accept()
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with sock, contextlib.suppress(OSError, SSL.Error):
            peer = Peer(sock, Enclave())
            peer.read_until()
            script(peer)
            peer.wait_for_hang_up()
        self.finished.set()
