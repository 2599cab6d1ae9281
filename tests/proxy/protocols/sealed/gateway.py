"""A gateway on loopback that terminates TLS, and does to each sealed call what a test says."""

import contextlib
import http.client
import ssl
import threading
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cryptography.hazmat.primitives import serialization

from tests.support.manager import encode_request
from tollhouse.attestation.authority import Authority
from tollhouse.attestation.certificates import new_key, pem
from tollhouse.attestation.leaf import Platform, issue_leaf

_FRAMING = ("host", "connection", "content-length", "transfer-encoding")


@dataclass
class Call:
    method: str
    target: str
    headers: dict
    body: bytes


@dataclass
class Answer:
    status: int
    headers: dict
    body: object  # bytes, or pieces as they come

    def whole(self):
        return self if isinstance(self.body, bytes) else replace(self, body=b"".join(self.body))


def _passing(headers):
    return {name.lower(): value for name, value in headers.items() if name.lower() not in _FRAMING}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def relay(self):
        gateway = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        call = Call(self.command, self.path, _passing(self.headers), body)
        gateway.seen.append(call)
        ours = call.method == "OPTIONS" or call.target.startswith("/__privasys/")
        answer = gateway.forward(call) if ours else gateway.tamper(call)
        self.send_response(answer.status)
        # It owns the connection, so nothing stops it from letting the page read a forgery.
        for name, value in ({"access-control-allow-origin": "*"} | answer.headers).items():
            self.send_header(name, value)
        if answer.status == 204:
            self.end_headers()
            return
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in filter(None, [answer.body] if isinstance(answer.body, bytes) else answer.body):
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST = do_PUT = do_DELETE = do_OPTIONS = relay

    def log_message(self, *_):
        pass


class Gateway(ThreadingHTTPServer):
    """Set `tamper` to a function from a Call to an Answer. It is `forward` to begin with."""

    request_queue_size = 256

    def __init__(self, manager):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.manager = manager
        self.url = f"https://localhost:{self.server_port}"
        self.seen = []
        self.tamper = self.forward

        authority, key = Authority.create(), new_key()
        expires = datetime.now(UTC) + timedelta(hours=1)
        platform = Platform("gateway", bytes(16), "dev")
        certificate = issue_leaf(authority, key, expires, platform, None, ["localhost"])
        secret = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        self.ca, identity = manager.folder / "gateway-ca.pem", manager.folder / "gateway.pem"
        self.ca.write_bytes(authority.cert_pem)
        identity.write_bytes(secret + pem(certificate))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(identity)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def forward(self, call):
        headers = call.headers | {"x-privasys-edge": "terminate"}
        with self.manager.connect() as sock:
            sock.sendall(encode_request(call.method, call.target, headers, call.body))
            response = http.client.HTTPResponse(sock, method=call.method)
        response.begin()

        def pieces():
            with response:
                yield from iter(response.read1, b"")

        answer = Answer(response.status, _passing(response.headers), pieces())
        return answer if response.chunked else answer.whole()
