"""An app on a raw socket, so that a test can answer with any bytes, or with none."""

import contextlib
import http.client
import socket
import socketserver
import threading
from dataclasses import dataclass


@dataclass
class Seen:
    """A request as the app received it."""

    method: str
    target: str
    lines: list  # (name, value), in bytes, in order
    sock: socket.socket
    stream: object
    body: bytes = b""

    def header(self, name):
        values = [value for key, value in self.lines if key.lower() == name.lower().encode()]
        return b", ".join(values).decode("latin-1") if values else None

    @property
    def names(self):
        return [name.lower().decode() for name, _ in self.lines]

    def pieces(self):
        if self.header("transfer-encoding"):
            while size := int(self.stream.readline(), 16):
                yield self.stream.read(size)
                self.stream.readline()
            self.stream.readline()
            return
        left = int(self.header("content-length") or 0)
        while left and (piece := self.stream.read1(min(left, 1 << 20))):
            left -= len(piece)
            yield piece

    def send(self, data):
        self.sock.sendall(data)

    def answer(self, status=200, body=b'{"ok":true}', headers=()):
        lines = b"".join(b"%b: %b\r\n" % header for header in headers)
        phrase = http.client.responses.get(status, "Odd").encode()
        head = b"HTTP/1.1 %d %b\r\n%bContent-Length: %d\r\n\r\n" % (
            status,
            phrase,
            lines,
            len(body),
        )
        self.send(head + (b"" if self.method == "HEAD" else body))

    def start_stream(self, content_type=b"text/event-stream"):
        self.send(
            b"HTTP/1.1 200 OK\r\nContent-Type: %b\r\nTransfer-Encoding: chunked\r\n\r\n"
            % content_type
        )

    def chunk(self, data):
        """An empty one ends the stream."""
        self.send(b"%x\r\n%b\r\n" % (len(data), data))

    def close(self):
        self.sock.shutdown(socket.SHUT_RDWR)

    def wait_for_hang_up(self):
        with contextlib.suppress(OSError):
            while self.stream.read1(1 << 16):
                pass


class _Handler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        app = self.server
        app.connections += 1
        with contextlib.suppress(OSError, ValueError):
            while start := self.rfile.readline():
                method, target, _ = start.decode("latin-1").split(" ")
                lines = []
                while line := self.rfile.readline().removesuffix(b"\r\n"):
                    lines.append(tuple(line.split(b": ", 1)))
                seen = Seen(method, target, lines, self.connection, self.rfile)
                if app.reads_body:
                    seen.body = b"".join(seen.pieces())
                app.requests.append(seen)
                app.script(seen)


class ScriptedApp(socketserver.ThreadingTCPServer):
    """Set `script` to a function of the `Seen` request. By default every answer is 200."""

    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 1024

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self):
        self.script = lambda seen: seen.answer(headers=[(b"Content-Type", b"application/json")])
        self.reads_body = True
        self.requests = []
        self.connections = 0

    def stop(self):
        self.shutdown()
        self.server_close()
