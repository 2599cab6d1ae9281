"""Stand before the manager, the engine or the registry, to make them private, slow or absent."""

import base64
import contextlib
import http.client
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_TLS_HANDSHAKE = b"\x16"


class _RegistryHandler(BaseHTTPRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            # The engine tries TLS first, and falls back if the answer is plain HTTP.
            if self.connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                self.connection.recv(65536)
                self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    def do_GET(self):
        relay = self.server
        if relay.credentials and self.headers["Authorization"] != relay.credentials:
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="private"')
            self.end_headers()
            return
        with contextlib.closing(http.client.HTTPConnection(relay.registry)) as registry:
            accept = {"Accept": ", ".join(self.headers.get_all("Accept", ["*/*"]))}
            registry.request(self.command, self.path, headers=accept)
            answer = registry.getresponse()
            body = answer.read()
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            self.send_header(name, value)
        self.end_headers()
        if relay.stall_after and len(body) > relay.stall_after:
            self.wfile.write(body[: relay.stall_after])
            relay.closed.wait()
        else:
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class RegistryRelay(ThreadingHTTPServer):
    def __init__(self, registry, login=None, stall_after=None):
        super().__init__(("127.0.0.1", 0), _RegistryHandler)
        self.registry = registry
        self.credentials = login and f"Basic {base64.b64encode(login.encode()).decode()}"
        self.stall_after = stall_after
        self.closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reference(self, image):
        return image.replace(self.registry, f"127.0.0.1:{self.server_port}")

    def __exit__(self, *_):
        self.closed.set()
        self.shutdown()
        self.server_close()


class EngineRelay:
    """Passes connections to the engine while `mode` is "up"; "silent" and "absent" do not."""

    def __init__(self, path):
        self.mode = "up"
        self.prefix = ("env", f"DOCKER_HOST=unix://{path}")
        self._held = []
        self._listener = socket.create_server(str(path), family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        for sock in (self._listener, *self._held):
            sock.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                self._held.append(caller)
                if self.mode == "absent":
                    caller.close()
                elif self.mode == "up":
                    engine = socket.socket(socket.AF_UNIX)
                    engine.connect(os.environ["DOCKER_HOST"].removeprefix("unix://"))
                    self._held.append(engine)
                    for ends in ((caller, engine), (engine, caller)):
                        threading.Thread(target=_pump, args=ends, daemon=True).start()


class CuttableRelay:
    """Passes connections to a loopback port, until `cut` ends those that it has."""

    def __init__(self, port):
        self._target = ("127.0.0.1", port)
        self._held = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        held, self._held = self._held, []
        for sock in held:
            with sock, contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._held.append(self._listener)
        self.cut()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._target)
                self._held += ends
                for source, sink in (ends, ends[::-1]):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=_pump, args=(source, sink), daemon=True).start()


def _pump(source, sink):
    with contextlib.suppress(OSError):
        while piece := source.recv(65536):
            sink.sendall(piece)
        sink.shutdown(socket.SHUT_WR)
