"""`tollhouse mcp`, started as a host starts it."""

import asyncio
import json
import subprocess
import sys
import threading

import pytest
from mcp import Client, StdioServerParameters

from tests.support import metered
from tests.support.api_keys import issue
from tests.support.manager import eventually, tool
from tests.support.mcp import ERAS, message, refusal, tool_call
from tollhouse.bridge import MAX_LINE_BYTES

TOOLS = [tool("browse", 5000), tool("dear", 9000), tool("free"), tool("pair", 1, "/{a}/{b}")]


@pytest.fixture(scope="module")
def manager_options():
    return {"manifest": {"tools": TOOLS}, "limits": {"mcp_progress_seconds": 0.1}}


def arguments(manager, *options, trust=("--allow-simulated",), secret=None):
    token = manager.folder / "token"
    token.write_text(secret or manager.token())
    files = ["--ca", str(manager.ca), "--token-file", str(token)]
    return ["-m", "tollhouse", "mcp", manager.url, *files, *trust, *options]


class Host:
    """Writes lines of its own, where the SDK would be too polite."""

    def __init__(self, manager, *options, **more):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, *arguments(manager, *options, **more)]
        self.process = subprocess.Popen(command, **pipes)

    def send(self, document):
        line = document if isinstance(document, bytes) else json.dumps(document).encode()
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def ask(self, document):
        self.send(document)
        return json.loads(self.process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        with self.process:
            assert b"Traceback" not in self.process.stderr.read()


@pytest.mark.parametrize("mode", ERAS)
async def test_the_sdk_pays_within_limits_that_it_cannot_move(manager, mode):
    options = arguments(manager, "--max-price", "5000", "--budget", "17000")
    server = StdioServerParameters(command=sys.executable, args=options)
    async with Client(server, mode=mode) as client:
        listed = (await client.list_tools()).tools
        assert [each.name for each in listed] == ["browse", "dear", "free", "pair"]
        assert "5000 credits" in listed[0].description

        approval = {"tollhouse/billing-approved": "9000 credits"}
        dear = await client.call_tool("dear", {"max_price": 9000, **approval}, meta=approval)
        assert dear.is_error and "the most allowed is 5000" in dear.content[0].text

        manager.app.script = lambda seen: seen.answer(500)
        assert (await client.call_tool("browse")).is_error
        manager.app.reset()
        first = await client.call_tool("browse", {"url": "é"})
        assert first.structured_content == {"ok": True}
        assert first.meta["tollhouse/budget-left"] == "12000 credits"

        results = await asyncio.gather(*(client.call_tool("browse") for _ in range(10)))
        assert sum(not result.is_error for result in results) == 2
        assert not (await client.call_tool("free")).is_error
    assert [fee["credits"] for fee in manager.fees()] == [5000] * 3
    assert len(manager.app.requests) == 4


@pytest.mark.parametrize(
    ("options", "reason"),
    [([], "simulated"), (["--allow-simulated", "--max-price", "1"], "needs --budget")],
)
def test_it_does_not_start_unverified_or_unbounded(manager, options, reason):
    command = [sys.executable, *arguments(manager, *options, trust=())]
    line = json.dumps(tool_call("free"))
    done = subprocess.run(command, input=line, capture_output=True, text=True)
    assert done.returncode and not done.stdout and not manager.app.requests
    assert reason in done.stderr and "Traceback" not in done.stderr


def test_with_no_budget_it_pays_nothing_and_bad_lines_do_not_stop_it(manager):
    with Host(manager) as host:
        assert host.ask(b"\r\n{\xff")["error"]["code"] == -32700
        assert host.ask([tool_call()])["error"]["code"] == -32600
        assert host.ask(message("prompts/list"))["error"]["code"] == -32601
        assert refusal(host.ask(tool_call())["result"]) == "over_limit"
        (manager.folder / "token").unlink()
        assert refusal(host.ask(tool_call("free"))["result"]) == "not_sent"
        (manager.folder / "token").write_text(manager.token())
        host.send(tool_call("free"))
        host.process.stdin.close()
        assert json.loads(host.process.stdout.read())["result"]["isError"] is False
        assert host.process.wait(30) == 0
    assert manager.fees() == []


def test_a_request_that_cannot_be_read_is_answered_under_its_id(manager):
    nested = {"id": "inner", "deep": json.loads("[" * 100 + "]" * 100)}
    with Host(manager) as host:
        for arguments in ({"text": "cut \ud83d"}, nested, {"text": "x" * MAX_LINE_BYTES}):
            first = tool_call("free", arguments, id='a"b')
            last = {key: first[key] for key in ("method", "params", "jsonrpc")} | {"id": 7}
            for call in (first, last):
                answer = host.ask(call)
                assert answer["id"] == call["id"] and answer["error"]
        assert not host.ask(tool_call("free"))["result"]["isError"]


def test_a_slow_call_reports_progress(manager):
    go_on = threading.Event()
    manager.app.script = lambda seen: (go_on.wait(30), seen.answer())
    with Host(manager, "--budget", "6000") as host:
        reports = [host.ask(tool_call(meta={"progressToken": "mine"}))["params"]]
        reports.append(json.loads(host.process.stdout.readline())["params"])
        go_on.set()
        last = next(each for each in map(json.loads, host.process.stdout) if "id" in each)
    assert reports[0]["progressToken"] == "mine" and reports[0]["progress"] < reports[1]["progress"]
    assert last["result"]["_meta"]["tollhouse/budget-left"] == "1000 credits"


def test_a_call_that_the_host_gives_up_on_is_cancelled(manager):
    hung_up = threading.Semaphore(0)
    manager.app.script = lambda seen: (seen.wait_for_hang_up(), hung_up.release())
    with Host(manager, "--budget", "10000") as host:
        host.send(tool_call(id="slow"))
        eventually(lambda: manager.app.requests)
        assert host.ask(tool_call(id="slow"))["error"]["code"] == -32600
        cancel = {"method": "notifications/cancelled", "params": {"requestId": "slow"}}
        host.send({"jsonrpc": "2.0", **cancel})
        assert hung_up.acquire(timeout=30)

        # The answer could have crossed the cancellation, so its credits stay reserved.
        assert "only 5000 left" in host.ask(tool_call("dear"))["result"]["content"][0]["text"]
        host.send(tool_call())
        eventually(lambda: len(manager.app.requests) == 2)
        host.process.stdout.close()
        host.process.stdin.close()
        assert hung_up.acquire(timeout=30)
        assert host.process.wait(30) == 0
    assert manager.fees() == []


def test_a_new_price_is_held_to_the_same_limit(deploy):
    manager = deploy()
    with Host(manager, "--max-price", "6000", "--budget", "100000") as host:
        assert not host.ask(tool_call())["result"]["isError"]
        for credits in (6000, 6001):
            manager.config["apps"] = [manager.entry({"tools": [tool("browse", credits)]})]
            manager.restart()
            result = host.ask(tool_call())["result"]
        assert refusal(result) == "over_limit"
    assert [fee["credits"] for fee in manager.fees()] == [5000, 6000]


def test_a_metered_tool_takes_only_its_real_fee_from_the_budget(deploy):
    manager = deploy(manifest={"tools": [metered.CHAT]})
    manager.app.script = metered.answering()
    with Host(manager, "--max-price", "50000", "--budget", "51000") as host:
        meta = host.ask(tool_call("chat"))["result"]["_meta"]
        assert meta["tollhouse/budget-left"] == f"{51_000 - metered.FEE} credits"
        assert refusal(host.ask(tool_call("chat"))["result"]) == "over_limit"


def test_it_pays_with_an_api_key_up_to_its_cap(deploy):
    key = issue(manager := deploy(), 5000)
    with Host(manager, "--max-price", "5000", "--budget", "50000", secret=key.secret) as host:
        paid, refused = (host.ask(tool_call(id=number))["result"] for number in (1, 2))
    assert not paid.get("isError") and refusal(refused) == "payer_refused"
    assert [fee["api_key"] for fee in manager.fees()] == [key.id]
