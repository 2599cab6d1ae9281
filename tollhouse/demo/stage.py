"""Starts the issuer, the example tool and a real manager, with their files in one folder."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from http.server import ThreadingHTTPServer
from pathlib import Path

from aiohttp import web

from tollhouse.background import in_background
from tollhouse.client.public import Client, TokenFile
from tollhouse.demo import tool
from tollhouse.demo.issuer import Issuer
from tollhouse.manifest.files import read_manifest_file
from tollhouse.manifest.label import LABEL, encode_label
from tollhouse.manifest.oci import write_layout
from tollhouse.tokens.roles import BILLING, MANAGER

APP = "summariser"
PAYER = "payer"
OWNER = "developer"
_START_SECONDS = 60


class DemoError(Exception):
    pass


@dataclass(frozen=True)
class Stage:
    folder: Path
    port: int
    issuer: Issuer
    manager: "subprocess.Popen[bytes]"

    @property
    def url(self) -> str:
        return f"https://localhost:{self.port}"

    @property
    def management_url(self) -> str:
        return f"https://127.0.0.1:{self.port}"

    @property
    def ca(self) -> Path:
        return self.folder / "state" / "ca.crt"

    @property
    def payer_token(self) -> Path:
        return self.folder / "payer.token"

    @property
    def operator_token(self) -> Path:
        return self.folder / "operator.token"

    @property
    def shop_token(self) -> Path:
        return self.folder / "shop.token"

    @property
    def ledger(self) -> Path:
        return self.folder / "ledger.db"

    def client(self, url: str, token: Path) -> Client:
        return Client(url, ca=self.ca, token=TokenFile(token), allow_simulated=True)


@contextlib.contextmanager
def staged(folder: Path, port: int) -> Iterator[Stage]:
    with _issuer() as issuer, _tool() as tool_port:
        document, _ = read_manifest_file(Path(__file__).with_name("privasys.json"))
        digest = write_layout(folder / "image", {LABEL: encode_label(document)})
        config = folder / "tollhouse.toml"
        config.write_text(
            f'listen = "127.0.0.1:{port}"\ntee = "simulated"\nworkers = 1\n\n'
            f'[auth]\nissuer = "{issuer.url}"\n\n'
            f'[[apps]]\nname = "{APP}"\nhostname = "localhost"\n'
            f'image = "registry.example/{APP}@{digest}"\nport = 8000\n'
            f'layout = "image"\nupstream = "http://127.0.0.1:{tool_port}"\n'
        )
        with _manager(config) as (process, port):
            stage = Stage(folder, port, issuer, process)
            stage.payer_token.write_text(issuer.token(PAYER))
            stage.operator_token.write_text(issuer.token("operator", [MANAGER]))
            stage.shop_token.write_text(issuer.token("shop", [BILLING]))
            yield stage


@contextlib.contextmanager
def _issuer() -> Iterator[Issuer]:
    sock = socket.create_server(("127.0.0.1", 0))
    issuer = Issuer(f"http://127.0.0.1:{sock.getsockname()[1]}")

    @contextlib.asynccontextmanager
    async def serving() -> AsyncIterator[None]:
        runner = web.AppRunner(issuer.application())
        await runner.setup()
        await web.SockSite(runner, sock).start()
        yield
        await runner.cleanup()

    with in_background(serving()):
        yield issuer


@contextlib.contextmanager
def _tool() -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), tool.Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@contextlib.contextmanager
def _manager(config: Path) -> Iterator[tuple["subprocess.Popen[bytes]", int]]:
    log = config.with_name("manager.log")
    with log.open("wb") as output:
        command = [sys.executable, "-P", "-m", "tollhouse", "serve", "--config", str(config)]
        process = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        yield process, _listening_port(process, log)
    finally:
        process.terminate()
        process.wait()


def _listening_port(process: "subprocess.Popen[bytes]", log: Path) -> int:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        for line in log.read_text().split("\n")[:-1]:
            if line.startswith('{"event":"listening"'):
                return int(json.loads(line)["port"])
        time.sleep(0.02)
    said = log.read_text().strip().rpartition("\n")[2].removeprefix("Error: ")
    raise DemoError(f"the manager did not start: {said}")
