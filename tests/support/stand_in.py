"""A manager that a test can make dishonest: one leaf, on a plain threaded TLS server."""

import contextlib
import http.client
import io
import json
import socket
import threading
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from OpenSSL import SSL

from tollhouse.attestation import binding, certificates
from tollhouse.attestation.authority import Authority
from tollhouse.attestation.encoding import b64u, from_b64u, sha256, spki
from tollhouse.attestation.leaf import Platform, Workload, issue_leaf
from tollhouse.attestation.simulator import Simulator
from tollhouse.manifest.document import read_document
from tollhouse.manifest.served import serve_manifest

DIGEST = b"\xd1" * 32
_MISDIRECTED = b"HTTP/1.1 421 X\r\nX-Tollhouse-Refusal: misdirected\r\nContent-Length: 0\r\n\r\n"


class Enclave:
    """The leaf, price list and evidence of one app."""

    def __init__(self, provider=None, *, profile="dev"):
        self.provider = provider or Simulator()
        self.authority = Authority.create()
        self.key = certificates.new_key()
        self.spki = spki(self.key.public_key())
        self.platform = Platform("1", bytes(16), profile)
        self.documents = {}  # by path, such as the boot log
        self.load()

    def load(self, credits=5000, command=(), volumes=()):
        price = {"credits": credits}
        tool = {"name": "browse", "endpoint": "/browse", "x-privasys": {"price": price}}
        self.manifest = serve_manifest(
            read_document({"tools": [tool]}),
            name="browser",
            issuer="https://id.example",
            audience="privasys-platform",
            port=8000,
            command=command,
            volumes=volumes,
            owners=(),
            configure=None,
        )
        self.workload = Workload(
            "browser", "localhost", f"r/b@sha256:{DIGEST.hex()}", DIGEST, sha256(self.manifest)
        )
        self.leaf = self.issue()

    def issue(self, *, key=None, profile=None, hours=24, **workload):
        return issue_leaf(
            self.authority,
            key or self.key,
            datetime.now(UTC) + timedelta(hours=hours),
            replace(self.platform, profile=profile or self.platform.profile),
            replace(self.workload, **workload),
        )


def attest_answer(mode, quote, tee="tdx", **more):
    minute = binding.quote_time(time.time())
    return {"v": 2, "mode": mode, "tee": tee, "quote": b64u(quote), "quote_time": minute, **more}


def _chunk(reader):
    return reader.read(int(reader.readline(), 16) + 2)[:-2]


class _Reader(io.RawIOBase):
    def __init__(self, tls):
        self._tls = tls

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._tls.recv_into(buffer)


class StandIn:
    """Speaks the stock protocol, so it has no batched mode. Override `attest` or `answer`."""

    def __init__(self, enclave):
        self.enclave = enclave
        self.requests = []  # (method, path, headers, body)
        self.says_continue_first = False  # even to a request that it then finds misdirected
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"https://localhost:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def attest(self, ask, tls):
        if ask["mode"] != "challenge":
            return 400, {}, {"v": 2, "error": "unknown mode"}
        context = from_b64u(ask["context"])
        exported = tls.export_keying_material(binding.EXPORTER_LABEL, 32, context)
        data = binding.challenge_data(sha256(self.enclave.spki), context, exported)
        provider = self.enclave.provider
        return 200, {}, attest_answer("challenge", provider.quote(data), provider.tee)

    def answer(self, method, path, headers, body):
        """The status, headers and body; or None, to hang up."""
        return 200, {}, b"{}"

    def _route(self, tls, method, path, headers, body):
        self.requests.append((method, path, headers, body))
        if path == "/__privasys/attest":
            return self.attest(json.loads(body), tls)
        if path == "/__privasys/manifest":
            return 200, {}, self.enclave.manifest
        if path == "/__privasys/collateral":
            return 200, {}, self.enclave.provider.collateral()
        if path in self.enclave.documents:
            return 200, {}, self.enclave.documents[path]
        return self.answer(method, path, headers, body)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(sock,), daemon=True).start()

    def _serve(self, sock):
        with sock, contextlib.suppress(SSL.Error, OSError):
            context = SSL.Context(SSL.TLS_METHOD)
            context.add_extra_chain_cert(self.enclave.authority.certificate)
            leaf, tls = self.enclave.leaf, SSL.Connection(context, sock)
            tls.use_certificate(leaf)
            tls.use_privatekey(self.enclave.key)
            tls.set_accept_state()
            reader = io.BufferedReader(_Reader(tls))
            while line := reader.readline():
                method, path, _ = line.decode().split()
                headers = http.client.parse_headers(reader)
                current = leaf == self.enclave.leaf
                if headers["Expect"] and (current or self.says_continue_first):
                    tls.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
                    body = b"".join(iter(lambda: _chunk(reader), b""))
                else:
                    body = reader.read(int(headers.get("Content-Length", 0)))
                if not current:
                    tls.sendall(_MISDIRECTED)
                    return
                if (answer := self._route(tls, method, path, headers, body)) is None:
                    return
                status, fields, body = answer
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
                head = f"HTTP/1.1 {status} X\r\nContent-Length: {len(body)}\r\n{lines}\r\n"
                tls.sendall(head.encode() + body)
