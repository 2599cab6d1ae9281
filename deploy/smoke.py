"""`make smoke`: proves the compose stack from outside, as a caller and the platform would see it.

It has a project name and ports of its own, so a stack that is already running is left alone.
"""

import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from typing import Any

from tollhouse import Client

ARGUMENTS = json.dumps({"text": "Tolls pay for roads. Roads need tolls. The sky is blue."})
RESTART_SECONDS = 120


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"FAILED  {what}: expected {wanted}, found {found}")
    print(f"ok      {what}: {found}", flush=True)


def run(*command: str | Path, **environment: str) -> str:
    """Returns the command's stdout. Its stderr is ours."""
    done = subprocess.run(command, env=os.environ | environment, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}FAILED  {' '.join(map(str, command))}")
    return done.stdout


def tollhouse(*arguments: str | Path) -> str:
    return run(sys.executable, "-m", "tollhouse", *arguments)


def compose_command() -> list[str]:
    for command in (["docker", "compose"], ["docker-compose"]):
        found = shutil.which(command[0])
        if found and subprocess.run([*command, "version"], capture_output=True).returncode == 0:
            return command
    sys.exit("make smoke needs Docker with Compose 2 or later")


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in held]


class Stack:
    def __init__(self, folder: Path) -> None:
        self.port, self._issuer_port, registry_port = free_ports(3)
        self.ca = folder / "ca.crt"
        self.manager_url = f"https://127.0.0.1:{self.port}"
        self._folder = folder
        self._example = f"127.0.0.1:{registry_port}/example"
        self._compose = [*compose_command(), "-f", str(Path(__file__).with_name("compose.yaml"))]
        project = f"tollhouse-smoke-{secrets.token_hex(3)}"
        self._environment = {
            "COMPOSE_PROJECT_NAME": project,
            "COMPOSE_PROGRESS": "quiet",
            "TOLLHOUSE_IMAGE": project,
            "TOLLHOUSE_PORT": str(self.port),
            "ISSUER_PORT": str(self._issuer_port),
            "REGISTRY_PORT": str(registry_port),
        }

    def compose(self, *arguments: str) -> str:
        return run(*self._compose, *arguments, **self._environment)

    def token_file(self, subject: str, *roles: str) -> Path:
        issuer = HTTPConnection("127.0.0.1", self._issuer_port, timeout=30)
        issuer.request("POST", "/token", json.dumps({"sub": subject, "roles": roles}))
        path = self._folder / f"{subject}.token"
        path.write_text(json.load(issuer.getresponse())["access_token"])
        return path

    def trusting(self, token_file: Path) -> list[str | Path]:
        return ["--ca", self.ca, "--allow-simulated", "--token-file", token_file]

    def fees(self, token_file: Path) -> Any:
        token = token_file.read_text()
        with Client(self.manager_url, ca=self.ca, token=token, allow_simulated=True) as manager:
            return manager.request("GET", "/api/v1/api-fees").json()["api_fees"]

    def call_unapproved(self, token_file: Path) -> tuple[int, str | None]:
        context = ssl.create_default_context(cafile=self.ca)
        app = HTTPSConnection("localhost", self.port, context=context, timeout=30)
        bearer = {"Authorization": f"Bearer {token_file.read_text()}"}
        app.request("POST", "/summarise", ARGUMENTS, bearer)
        answer = app.getresponse()
        return answer.status, answer.headers["X-Billing-Price"]

    def await_app(self, token_file: Path) -> tuple[int, str | None] | None:
        for _ in range(RESTART_SECONDS * 4):
            try:
                return self.call_unapproved(token_file)
            except OSError:  # until the app is back, no certificate has its name
                time.sleep(0.25)
        return None

    def app_containers(self) -> list[str]:
        listing = run("docker", "ps", "-aq", "--filter", f"ancestor={self._example}")
        return listing.split()

    def remove(self) -> None:
        self.compose("down", "--volumes")
        left = self.app_containers()
        images = [self._example, self._environment["TOLLHOUSE_IMAGE"]]
        subprocess.run(["docker", "image", "rm", *images], capture_output=True)
        expect("app containers left behind", left, [])


def prove(stack: Stack, ledger: Path) -> None:
    print("building and starting the stack", flush=True)
    stack.compose("build")
    print(stack.compose("run", "--rm", "-T", "example"), end="")
    stack.ca.write_text(stack.compose("exec", "-T", "manager", "cat", "/var/lib/tollhouse/ca.crt"))
    expect("app containers", len(stack.app_containers()), 1)
    version = stack.compose("exec", "-T", "manager", "tollhouse", "--version").strip()
    expect(f"{version} is compiled", "(compiled, " in version, True)
    compilers = stack.compose("exec", "-T", "manager", "sh", "-c", "command -v gcc || true")
    expect("compilers in the image", compilers.split(), [])
    payer = stack.token_file("payer")
    platform = stack.token_file("platform", "privasys-platform:billing")
    books = ["ledger", "--db", str(ledger)]
    where = ["--manager", stack.manager_url, "--issuer", "http://issuer:9000"]
    tollhouse(*books, "register", "example", "--owner", "developer", *where)
    tollhouse(*books, "topup", "payer", "1000000")

    expect("a call without approval", stack.call_unapproved(payer), (402, "5000 credits"))
    url = f"https://localhost:{stack.port}/summarise"
    paying = ["--data", ARGUMENTS, "--max-price", "5000", *stack.trusting(payer)]
    answer = json.loads(tollhouse("call", url, *paying))
    expect("an attested, paid call", answer["keywords"][:2], ["tolls", "roads"])
    fees = stack.fees(platform)
    expect("fees", [(fee["caller_sub"], fee["credits"]) for fee in fees], [("payer", 5000)])

    stack.compose("restart", "manager")
    expect("the app after a restart", stack.await_app(payer), (402, "5000 credits"))
    expect("the same fee after a restart", stack.fees(platform) == fees, True)

    tollhouse(*books, "settle", stack.manager_url, "--once", *stack.trusting(platform))
    expect(
        "balances",
        json.loads(tollhouse(*books, "balances", "--json")),
        {"accounts": {"payer": 995_000, "developer": 4_250}, "platform": 750},
    )
    expect("a payer with credit", stack.call_unapproved(payer), (402, "5000 credits"))
    stranger = stack.token_file("stranger")
    expect("a stranger, who is offered no price", stack.call_unapproved(stranger), (402, None))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        stack = Stack(Path(folder))
        run("docker", "version")
        try:
            prove(stack, Path(folder, "ledger.db"))
        except BaseException:
            print(stack.compose("logs", "--tail", "50"), file=sys.stderr)
            raise
        finally:
            stack.remove()


if __name__ == "__main__":
    main()
