"""A real `tollhouse serve` process, with an issuer and an app, all on loopback."""

import contextlib
import http.client
import json
import signal
import socket
import ssl
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.forks import Fork
from tests.support.issuer import RunningIssuer
from tests.support.quick_tls import QuickTls
from tests.support.scripted_app import ScriptedApp
from tollhouse.manifest.label import LABEL, encode_label
from tollhouse.manifest.oci import write_layout

_ESTABLISHED = "01"
APP_ID = "0123456789abcdef0123456789abcdef"


def tool(name, credits=0, endpoint=None, **privasys):
    if credits:
        privasys["price"] = {"credits": credits, **privasys.get("price", {})}
    return {"name": name, "endpoint": endpoint or f"/{name}", "x-privasys": privasys}


MANIFEST = {"tools": [tool("browse", 5000), tool("api_browse", 5000, "/api/browse"), tool("free")]}


def eventually(condition, seconds=30):
    """The first true value of `condition()`. It asks ever less often, to leave others the CPU."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, "the condition never held"
        time.sleep(min(max(0.02, waited / 20), 0.25))
    return value


def is_running(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def children_of(pid):
    listed = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return set(map(int, " ".join(listed).split()))


def to_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {to_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(to_toml, value)) + "]"
    return json.dumps(value)


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    @property
    def code(self):
        return self.headers["X-Tollhouse-Refusal"]

    @property
    def charged(self):
        return self.headers["X-Billing-Charged"]


def read_response(sock, method="POST"):
    response = http.client.HTTPResponse(sock, method=method)
    response.begin()
    return Response(response.status, response.headers, response.read())


def encode_request(method, target, headers=(), body=b"", host="localhost"):
    """Exactly these bytes, with nothing added but Host and the body's length."""
    pairs = list(headers.items() if isinstance(headers, dict) else headers)
    if body:
        pairs.append(("Content-Length", len(body)))
    lines = "".join(f"{name}: {value}\r\n" for name, value in [("Host", host), *pairs])
    return f"{method} {target} HTTP/1.1\r\n{lines}\r\n".encode("latin-1") + body


class Manager:
    """The app "browser" is at https://localhost:PORT, and management at https://127.0.0.1:PORT.

    `load` adds fields to that app's entry, `apps` replaces the list of apps, and other keywords
    are keys or sections of the config file. If `forked`, and with no `prefix`, it starts as a fork.
    """

    def __init__(
        self, folder, manifest=MANIFEST, load=None, apps=None, prefix=(), forked=False, **config
    ):
        self.folder = folder
        self.issuer = RunningIssuer()
        self.app = ScriptedApp()
        self.process = None
        self.orphans = set()
        self.port = 0
        self.prefix = prefix  # a command that runs the manager, such as prlimit
        self.forked = forked
        self.state_dir = folder / "state"
        self.ca = self.state_dir / "ca.crt"
        self.config_path = folder / "tollhouse.toml"
        self.log_path = folder / "manager.log"
        if apps is None:
            apps = [self.entry(manifest, **(load or {}))]
        auth = {"issuer": self.issuer.url, **config.pop("auth", {})}
        self.config = {"tee": "simulated", "workers": 1, "auth": auth, "apps": apps, **config}

    def entry(self, manifest, name="browser", hostname="localhost", **more):
        """An app of the config file, with this manifest in its label."""
        layout = self.folder / f"image-{name}"
        digest = write_layout(layout, {LABEL: encode_label(manifest)})
        return {
            "name": name,
            "hostname": hostname,
            "image": f"registry.example/{name}@{digest}",
            "port": 8000,
            "layout": str(layout),
            "upstream": self.app.url,
            "app_id": APP_ID,
            **more,
        }

    @property
    def url(self):
        return f"https://localhost:{self.port}"

    @property
    def management_url(self):
        return f"https://127.0.0.1:{self.port}"

    # The process.

    def spawn(self):
        eventually(lambda: not any(map(is_running, self.orphans)))  # they hold the port
        config = {"listen": f"127.0.0.1:{self.port}", **self.config}
        self.config_path.write_text("".join(f"{k} = {to_toml(v)}\n" for k, v in config.items()))
        arguments = ["serve", "--config", self.config_path]
        with self.log_path.open("wb") as log:
            if self.forked and not self.prefix:
                workers = config.get("workers")  # a lone one shares the hub's process
                self.process = Fork(arguments, log.fileno(), workers if workers in (2, 3) else 0)
            else:
                command = [*self.prefix, sys.executable, "-m", "tollhouse", *arguments]
                self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def start(self):
        """A later start keeps the port and the state."""
        self.spawn()
        return self.wait_until_listening()

    def wait_until_listening(self):
        eventually(lambda: self.logged("listening") or self.process.poll() is not None, 90)
        assert self.process.poll() is None, self.log_path.read_text()
        self.port = self.logged("listening")[0]["port"]
        self.tls = ssl.create_default_context(
            cafile=self.config.get("tls", {}).get("ca_cert", self.ca)
        )
        return self

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(how)
        status = self.process.wait(60)
        log = self.log_path.read_text()
        assert "Traceback" not in log and '"internal_error"' not in log, log
        return status

    def kill(self):
        self.orphans = children_of(self.process.pid)
        self.stop(signal.SIGKILL)

    def restart(self):
        assert self.stop() == 0
        self.start()

    def close(self):
        try:
            if self.process and self.process.poll() is None:
                self.stop()
        finally:
            if self.process:
                self.process.kill()
            self.issuer.stop()
            self.app.stop()

    def logged(self, event):
        whole = self.log_path.read_text().rpartition("\n")[0]
        return [json.loads(line) for line in whole.split("\n") if f'"event":"{event}"' in line]

    # Callers.

    def token(self, subject="payer", **claims):
        return self.issuer.token(subject, **claims)

    def operator_token(self, role="manager"):
        return self.issuer.token("operator", [f"privasys-platform:{role}"])

    def approval(self, credits=5000, subject="payer"):
        return {
            "Authorization": f"Bearer {self.token(subject)}",
            "X-Billing-Approved": f"{credits} credits",
        }

    def _dial(self, source="127.0.0.1"):
        sock = socket.create_connection(("127.0.0.1", self.port), 60, (source, 0))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock

    def connect(self, host="localhost", source="127.0.0.1"):
        return self.tls.wrap_socket(self._dial(source), server_hostname=host)

    def request(self, method, target, headers=(), body=b"", host="localhost"):
        with self._dial() as sock:
            tls = QuickTls(sock, host, self.tls)
            tls.sendall(encode_request(method, target, headers, body, host))
            return read_response(tls, method)

    def pay(self, target="/browse", headers=None, body=b"{}", method="POST", credits=5000):
        return self.request(method, target, self.approval(credits) | (headers or {}), body)

    def begin(self, target="/browse", headers=None, body=b"{}", method="POST"):
        """Sends an approved call, and returns its socket with the answer unread."""
        sock = self.connect()
        sock.sendall(encode_request(method, target, self.approval() | (headers or {}), body))
        return sock

    # The platform.

    def admin(self, method, target, document=None, role="manager", token=None):
        headers = {"Authorization": f"Bearer {token or self.operator_token(role)}"}
        body = b"" if document is None else json.dumps(document).encode()
        return self.request(method, target, headers, body, host="127.0.0.1")

    def feed(self, query="limit=50000"):
        response = self.admin("GET", f"/api/v1/api-fees?{query}")
        assert response.status == 200, response.body
        return response.json()

    def fees(self):
        return self.feed()["api_fees"]

    def acknowledge_all(self):
        self.feed(f"ack={2**62}&epoch={self.feed('limit=1')['epoch']}")

    def metric(self, name, /, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.admin("GET", "/metrics").body.decode())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def has_read_everything(self):
        """Whether no byte waits in the kernel, at either end of any caller's connection."""
        port = f":{self.port:04X}"
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
        ours = [row for row in rows if row[1].endswith(port) or row[2].endswith(port)]
        return all(row[4] == "00000000:00000000" for row in ours if row[3] == _ESTABLISHED)

    def settle_down(self):
        """Waits until callers' connections have ended, and their calls with them."""
        eventually(lambda: self.metric("tollhouse_connections") == 1)
