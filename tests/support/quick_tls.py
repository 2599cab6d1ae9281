"""TLS by pyOpenSSL, whose handshake takes a third of the CPU of that in the system's OpenSSL 3.0.

It verifies the chain, but not the host name.
"""

import contextlib
import functools
import io

from cryptography.hazmat.bindings.openssl.binding import Binding
from OpenSSL import SSL, crypto


@functools.lru_cache(maxsize=16)
def _context(authorities):
    context = SSL.Context(SSL.TLS_METHOD)
    Binding.lib.SSL_CTX_set1_curves_list(context._context, b"X25519")
    context.set_verify(SSL.VERIFY_PEER)
    for each in authorities:
        context.get_cert_store().add_cert(crypto.load_certificate(crypto.FILETYPE_ASN1, each))
    return context


@contextlib.contextmanager
def _as_os_error():
    try:
        yield
    except SSL.Error as error:
        raise ConnectionError(repr(error)) from None


class QuickTls(io.RawIOBase):
    """Enough of a socket to send a request, and for http.client to read the answer."""

    def __init__(self, sock, host, trusting):
        sock.setblocking(True)
        self._tls = SSL.Connection(_context(tuple(trusting.get_ca_certs(binary_form=True))), sock)
        self._tls.set_connect_state()
        if not host[0].isdigit():
            self._tls.set_tlsext_host_name(host.encode())

    def sendall(self, data):
        with _as_os_error():
            self._tls.sendall(data)

    def readable(self):
        return True

    def readinto(self, buffer):
        with _as_os_error(), contextlib.suppress(SSL.ZeroReturnError):
            while True:
                with contextlib.suppress(SSL.WantReadError):  # a signal came
                    return self._tls.recv_into(buffer)
        return 0

    def makefile(self, _mode):
        return io.BufferedReader(self)
