"""deploy/examples/llm: a real llama-server behind a real manager, called with the stock SDK."""

import json
import os
import shutil
import socket
import subprocess

import httpx2
import openai
import pytest

from tests.support.connect import RunningConnect
from tests.support.guide import ROOT, follow_page, replaced
from tests.support.manager import eventually
from tests.support.shared import unavailable
from tollhouse import Budget, Consent, HttpxTransport

EXAMPLE = ROOT / "deploy" / "examples" / "llm"
MANIFEST = json.loads((EXAMPLE / "manifest.json").read_text())
MAXIMUM = 2600
ASK = {
    "model": "smol",
    "messages": [{"role": "user", "content": "Tell a long story about a bridge."}],
    "temperature": 0,
}


def fee_for(prompt_tokens, completion_tokens):
    return 100 + (150 * prompt_tokens + 600 * completion_tokens) // 1000


@pytest.fixture(scope="module")
def llama_url(tmp_path_factory):
    program, model = shutil.which("llama-server"), os.environ.get("TOLLHOUSE_TEST_MODEL")
    if not (program and model):
        unavailable("needs llama-server on PATH, and TOLLHOUSE_TEST_MODEL from .ci/make-model")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    given = json.loads((EXAMPLE / "Dockerfile").read_text().partition("\nCMD ")[2])
    options = dict(zip(given[::2], given[1::2], strict=True))
    options |= {"--model": model, "--host": "127.0.0.1", "--port": str(port), "--threads": "1"}
    log = tmp_path_factory.mktemp("llama") / "log"
    url = f"http://127.0.0.1:{port}"

    def is_ready():
        assert process.poll() is None, log.read_text()
        with socket.socket() as sock:
            listening = sock.connect_ex(("127.0.0.1", port)) == 0
        return listening and httpx2.get(f"{url}/health").is_success

    command = [program, *(word for option in options.items() for word in option)]
    with log.open("wb") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            eventually(is_ready, 90)
            yield url
        finally:
            process.kill()


@pytest.fixture(scope="module")
def manager_options(llama_url):
    return {"manifest": MANIFEST, "load": {"upstream": llama_url}}


@pytest.fixture
def budget():
    return Budget(100_000)


@pytest.fixture
def sdk(manager, budget):
    trust = {"ca": manager.ca, "allow_simulated": True}
    transport = HttpxTransport(
        manager.url, token=manager.token(), consent=Consent(budget=budget), **trust
    )
    http = httpx2.Client(transport=transport)
    with openai.OpenAI(base_url=f"{manager.url}/v1", api_key="unused", http_client=http) as sdk:
        yield sdk


def only_fee(manager):
    [fee] = eventually(manager.fees)
    return fee["credits"]


def test_the_readmes_first_screen(manager, tmp_path):
    if not shutil.which("jq"):
        unavailable("jq is not installed")
    (tmp_path / "token").write_text(manager.token())
    ours = {
        "https://localhost:8443": manager.url,
        "state/ca.crt": str(manager.ca),
        "input_tokens=37, cached_tokens=0": "…",  # another test may have warmed the cache
    }
    first_screen = (ROOT / "README.md").read_text().partition("\n## ")[0]
    follow_page(replaced(first_screen, ours), tmp_path)
    assert only_fee(manager) == fee_for(37, 7)


def test_a_whole_answer_costs_its_tokens_whether_or_not_they_were_cached(manager, sdk, budget):
    usages = [sdk.chat.completions.create(**ASK, max_tokens=20).usage for _ in range(2)]
    assert usages[1].prompt_tokens_details.cached_tokens and usages[1].completion_tokens == 20
    expected = [fee_for(usage.prompt_tokens, usage.completion_tokens) for usage in usages]
    assert [fee["credits"] for fee in manager.fees()] == expected
    assert (budget.spent, budget.reserved) == (sum(expected), 0)


def test_a_stream_costs_its_tokens(manager, sdk, budget):
    with_usage = {"stream": True, "stream_options": {"include_usage": True}}
    *_, last = sdk.chat.completions.create(**ASK, max_tokens=30, **with_usage)
    assert last.usage.completion_tokens == 30
    assert only_fee(manager) == budget.spent == fee_for(last.usage.prompt_tokens, 30)


def test_connect_logs_the_fees_of_a_stream_with_no_usage_and_of_one_cut_off(manager):
    with (
        RunningConnect(manager, "--budget", 2 * MAXIMUM, url=f"{manager.url}/v1") as connect,
        openai.OpenAI(base_url=connect.url, api_key=connect.api_key) as sdk,
    ):
        *_, last = sdk.chat.completions.create(**ASK, max_tokens=30, stream=True)
        assert last.usage is None
        assert only_fee(manager) == fee_for(last.timings["cache_n"] + last.timings["prompt_n"], 30)
        with sdk.chat.completions.create(**ASK, stream=True) as stream:
            next(stream)
        eventually(lambda: connect.log.count("charged") == 2)
    whole, cut = (fee["credits"] for fee in manager.fees())
    first, second = connect.log.splitlines()[-2:]
    assert f"charged {whole} credits" in first and "output_tokens=30" in first
    assert f"charged {cut} credits" in second
    assert second.endswith(f"; {2 * MAXIMUM - whole - cut} credits left")


@pytest.mark.parametrize("counted", [False, True])
def test_a_stream_that_is_cut_off_costs_about_what_was_sent(manager, sdk, budget, counted):
    extra = {"ignore_eos": True, "timings_per_token": counted}
    with sdk.chat.completions.create(**ASK, max_tokens=2000, stream=True, extra_body=extra) as some:
        *_, last = (next(some) for _ in range(30))
        request_bytes = len(some.response.request.content)
    [fee] = eventually(manager.fees)
    usage = fee["usage"]
    assert usage["request_bytes"] == request_bytes and 30 <= usage["events"] < 200
    if counted:
        prompt_tokens = last.timings["cache_n"] + last.timings["prompt_n"]
        assert last.timings["predicted_n"] <= usage["output_tokens"] < 200
        assert fee["credits"] == fee_for(prompt_tokens, usage["output_tokens"])
    else:
        assert fee["credits"] == 100 + (20 * request_bytes + 500 * usage["events"]) // 1000
    assert (budget.spent, budget.reserved) == (fee["credits"], 0)


def test_what_would_be_undercounted_is_not_served(manager, sdk):
    assert [model.id for model in sdk.models.list()] == ["smol"]
    with pytest.raises(openai.BadRequestError, match="n_cmpl"):
        sdk.chat.completions.create(**ASK, n=2)
    with pytest.raises(openai.BadRequestError, match="/grammar"):
        sdk.chat.completions.create(**ASK, extra_body={"grammar": 'root ::= "a"'})
    for path in ("/chat/completions", "/completion", "/v1/completions", "/v1/messages", "/slots"):
        with pytest.raises(openai.NotFoundError) as denied:
            sdk.post(manager.url + path, cast_to=object, body=ASK)
        assert denied.value.code == "undeclared_route"
    assert manager.fees() == []
