"""What the benchmarks share: an nginx app, front doors pinned to one core, and wrk on another."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from tests.support.manager import Manager, children_of, eventually, tool

CORES = sorted(os.sched_getaffinity(0))
FRONT_CORE, LOAD_CORE = CORES[-1], CORES[0]
MIB = 1024 * 1024
REQUEST_BODY = json.dumps({"url": "x" * 245}).encode()  # 256 bytes
ANSWER_BODY = json.dumps({"text": "x" * 1012})  # 1 KiB
_CHAT = {
    "id": "chatcmpl-0123456789abcdef",
    "object": "chat.completion",
    "created": 1798761600,
    "model": "small",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "@"}, "finish_reason": "stop"}
    ],
    "usage": {"prompt_tokens": 2000, "completion_tokens": 200, "total_tokens": 2200},
}
CHAT_BODY = json.dumps(_CHAT).replace("@", ("Some words, " * 85)[: 1025 - len(json.dumps(_CHAT))])
TOOLS = [tool("browse", 5000), tool("download", 5000), tool("upload", 5000), tool("free")]

_REPORT = """
done = function(summary, latency)
  local e = summary.errors
  print(string.format('{"answers":%d,"seconds":%f,"not_2xx":%d,"broken":%d,"p50":%d,"p99":%d}',
    summary.requests, summary.duration / 1e6, e.status, e.connect + e.read + e.write + e.timeout,
    latency:percentile(50), latency:percentile(99)))
end
"""


def pinned(*cores: int) -> list[str]:
    return ["taskset", "-c", ",".join(map(str, cores))]


def program(name: str) -> str:
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if found is None:
        raise SystemExit(f"the benchmark needs `{name}` on PATH: see docs/performance.md")
    return found


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    return [pid, *(each for child in children_of(pid) for each in family(child))]


def cpu_seconds(pid: int) -> float:
    """User and system time of a process and its descendants."""
    stats = (Path(f"/proc/{each}/stat").read_text().rpartition(")")[2] for each in family(pid))
    return sum(int(tick) for stat in stats for tick in stat.split()[11:13]) / os.sysconf(
        "SC_CLK_TCK"
    )


def resident_bytes(pid: int) -> int:
    pages = sum(int(Path(f"/proc/{each}/statm").read_text().split()[1]) for each in family(pid))
    return pages * os.sysconf("SC_PAGE_SIZE")


@dataclass(frozen=True)
class Door:
    """Whatever listens on `port` for https://localhost."""

    name: str
    port: int
    pid: int
    manager: Manager | None = None
    keeps_backlog: bool = False  # if so, stored fees are counted by their metric, not pulled

    @staticmethod
    def of(manager: Manager, name: str = "Tollhouse") -> "Door":
        return Door(name, manager.port, manager.process.pid, manager)


@dataclass(frozen=True)
class Run:
    rate: float
    cpu_us: float  # for each call
    p50_ms: float
    p99_ms: float
    resident_mb: float


def median(runs: Sequence[Run]) -> Run:
    return Run(
        *(statistics.median(getattr(run, each.name) for run in runs) for each in fields(Run))
    )


class Rig(contextlib.ExitStack):
    """Everything that it starts ends with it."""

    def __init__(self) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self.folder.chmod(0o755)  # nginx's workers give up root
        self.app_port = free_port()
        (self.folder / "download").write_bytes(os.urandom(MIB))
        answer = f"default_type application/json; return 200 '{ANSWER_BODY}';"
        self.nginx(
            self.app_port,
            LOAD_CORE,
            f"""server {{
                listen 127.0.0.1:{self.app_port} backlog=4096;
                location / {{ add_header Series $http_series; {answer} }}
                location = /chat {{ default_type application/json; return 200 '{CHAT_BODY}'; }}
                location = /download {{ root {self.folder}; }}
                # Proxying to itself makes nginx read the whole body before it answers.
                location = /upload {{
                    proxy_pass http://127.0.0.1:{self.app_port}/free;
                    proxy_pass_request_body off; proxy_set_header Content-Length "";
                }}
            }}""",
        )

    def subfolder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def start(self, command: Sequence[object], port: int, **options: Any) -> int:
        """Returns the process id once the port is open."""
        with (self.folder / f"{port}.log").open("wb") as log:
            process = subprocess.Popen([*map(str, command)], stdout=log, stderr=log, **options)
        self.callback(process.wait)
        self.callback(process.terminate)

        def is_open() -> bool:
            if process.poll() is not None:
                raise SystemExit(Path(log.name).read_text())
            with socket.socket() as sock:
                return sock.connect_ex(("127.0.0.1", port)) == 0

        eventually(is_open)
        return process.pid

    def nginx(self, port: int, core: int, servers: str) -> int:
        folder = self.subfolder()
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        (folder / "nginx.conf").write_text(
            f"""daemon off; pid {folder}/pid; worker_rlimit_nofile 16384;
            events {{ worker_connections 8192; }}
            http {{
                {" ".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)}
                access_log off; sendfile on; keepalive_requests 100000000;
                client_max_body_size 0; client_body_buffer_size 2m;
                {servers}
            }}"""
        )
        command = [program("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"]
        return self.start([*pinned(core), *command], port)

    def manager(
        self,
        tools: Sequence[object] = TOOLS,
        cores: Sequence[int] = (FRONT_CORE,),
        app_port: int | None = None,
        start: bool = True,
        mcp: str | None = None,
        **options: Any,
    ) -> Manager:
        """Tollhouse with its shipped defaults, logs and metrics included, but one worker."""
        load = {"upstream": f"http://127.0.0.1:{app_port or self.app_port}"}
        manifest = {"tools": list(tools)} | ({"x-privasys": {"mcp": mcp}} if mcp else {})
        manager = Manager(self.subfolder(), manifest, load, prefix=pinned(*cores), **options)
        self.callback(manager.close)
        return manager.start() if start else manager

    def wrk(
        self,
        door: Door,
        path: str,
        headers: Mapping[str, str],
        *,
        body: bytes = REQUEST_BODY,
        connections: int = 64,
        seconds: int = 3,
        lua: str = "",
        refused: bool = False,
        paid: bool = False,
    ) -> Run:
        """Fails unless every answer is as expected and, if `paid`, has exactly one fee."""
        folder = self.subfolder()
        (folder / "body").write_bytes(body)
        script = [f"wrk.headers[{json.dumps(k)}] = {json.dumps(v)}" for k, v in headers.items()]
        if body:
            script.append(f'wrk.method = "POST"; wrk.body = io.open("{folder}/body"):read("*a")')
        (folder / "load.lua").write_text("\n".join([*script, lua, _REPORT]))
        command = [*pinned(LOAD_CORE), program("wrk"), "-t1", f"-c{connections}", f"-d{seconds}s"]
        command += ["--timeout", "30s", "-s", str(folder / "load.lua")]

        checked = checking_fees(door, connections) if paid else contextlib.nullcontext([])
        with checked as answered:
            before = cpu_seconds(door.pid)
            url = f"https://localhost:{door.port}{path}"
            output = subprocess.run([*command, url], capture_output=True, text=True, check=True)
            used, resident = cpu_seconds(door.pid) - before, resident_bytes(door.pid)
            seen = json.loads(output.stdout.splitlines()[-1])
            answers = seen["answers"]
            if not answers or seen["broken"] or seen["not_2xx"] != (answers if refused else 0):
                raise SystemExit(f"{door.name} gave unexpected answers to {path}: {seen}")
            answered.append(answers)
        rate = answers / seen["seconds"]
        return Run(rate, used / answers * 1e6, seen["p50"] / 1e3, seen["p99"] / 1e3, resident / 1e6)


@contextlib.contextmanager
def meanwhile(work: Callable[[threading.Event], object]) -> Iterator[None]:
    """`work` runs in a thread, until the event is set."""
    stop = threading.Event()
    thread = threading.Thread(target=work, args=(stop,))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def side_by_side(
    managers: Sequence[Manager], load: Callable[[Manager], object], rounds: int
) -> list[float]:
    """CPU µs a call of each. They run at once on the same cores, so noise falls on them alike."""

    def used(manager: Manager) -> tuple[float, float]:
        calls = manager.metric("tollhouse_credits_charged_total") / 5000
        return cpu_seconds(manager.process.pid), calls

    with ThreadPoolExecutor() as threads:
        for _ in range(3):  # each worker first verifies each token, and borrows for each payer
            list(threads.map(load, managers))
        before = list(map(used, managers))
        for _ in range(rounds):
            list(threads.map(load, managers))
    after = list(map(used, managers))
    return [(b[0] - a[0]) / (b[1] - a[1]) * 1e6 for a, b in zip(before, after, strict=True)]


def varying(header: str, value: str) -> str:
    """Lua that gives each request its own `header`, a Lua expression of its number `n`."""
    # LuaJIT hashes only a few bytes of a long string, so the last ones must differ too.
    return f"""local n, before, after = 0
        init = function()
          wrk.headers["{header}"] = "@"; before, after = wrk.format():match("(.-)@(.*)....")
        end
        request = function()
          n = n + 1; return before .. {value} .. after .. string.format("%04x", n % 65536)
        end"""


def taking_turns(bearers: Sequence[str]) -> str:
    """Lua that sends each request with the next of these tokens."""
    tokens = ", ".join(f'"Bearer {each}"' for each in bearers)
    return f"""local tokens, requests, n = {{{tokens}}}, {{}}, 0
        init = function()
          for i, token in ipairs(tokens) do
            wrk.headers["Authorization"] = token; requests[i] = wrk.format()
          end
        end
        request = function() n = n + 1; return requests[n % #requests + 1] end"""


def fresh_keys() -> str:
    return varying("Idempotency-Key", f'"{secrets.token_hex(12)}" .. n')


def series_keys(bearers: Sequence[str]) -> str:
    """As each of these clients takes and gives back its series. The app says which has ended."""
    series, last = secrets.token_hex(14), secrets.token_hex(16)
    clients = ", ".join(f'{{token = "Bearer {each}"}}' for each in bearers)
    return rf"""local clients, idle_of, numbers = {{{clients}}}, {{}}, {{}}
        local function token_and_key(n)
          local client = clients[n % #clients + 1]
          local s = table.remove(client) or #numbers + 1
          numbers[s], idle_of[s] = (numbers[s] or -1) + 1, client
          return string.format("%s\r\nIdempotency-Key: th1_{series}%04x_%d_{last}\r\nSeries: %d",
            client.token, s, numbers[s], s)
        end
        response = function(status, headers)
          local s = tonumber(headers["Series"]); table.insert(idle_of[s], s)
        end
        {varying("Authorization", "token_and_key(n)")}"""


def pull_all(manager: Manager, limit: int = 50_000) -> Iterator[dict[str, Any]]:
    """Pulls and acknowledges until the feed is empty."""
    page = manager.feed(f"limit={limit}")
    while fees := page["api_fees"]:
        yield from fees
        page = manager.feed(f"limit={limit}&ack={fees[-1]['seq']}&epoch={page['epoch']}")


@contextlib.contextmanager
def checking_fees(door: Door, connections: int) -> Iterator[list[int]]:
    """wrk stops with a call in flight on each connection, and does not count those answers."""
    answered: list[int] = []
    manager = door.manager
    if manager is None:
        yield answered
        return
    if not door.keeps_backlog:
        manager.acknowledge_all()
    credits = manager.metric("tollhouse_credits_charged_total")
    yield answered
    time.sleep(0.1)
    if door.keeps_backlog:
        fees = (manager.metric("tollhouse_credits_charged_total") - credits) // 5000
    else:
        fees = len({fee["call_id"] for fee in pull_all(manager)})
    if not 0 <= fees - sum(answered) <= connections:
        raise SystemExit(f"{fees} fees for {sum(answered)} paid answers")


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """In Markdown, as docs/performance.md holds it."""
    for row in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
