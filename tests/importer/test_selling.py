"""Unchanged services, sold from imported manifests."""

import asyncio
import json

import pytest
from jsonschema import Draft202012Validator

from tests.importer.workshop import serving
from tests.support.guide import follow
from tests.support.mcp import APPROVED, sdk
from tests.support.mcp_servers import running
from tests.support.scripted_app import ScriptedApp
from tollhouse import Client, Consent

TREE = {"text": "a", "steps": [{"text": "b", "steps": [{"text": "c", "speed": "fast"}]}]}


@pytest.fixture(scope="module")
def service():
    with serving() as url:
        yield url


@pytest.fixture(scope="module")
def mcp_server():
    with running("python-sessions") as urls:
        yield urls["python-sessions"]


def over_mcp(manager, ask):
    async def session():
        async with sdk(manager) as host:
            return await ask(host)

    return asyncio.run(session())


def test_the_guide_for_a_rest_service(service, tmp_path):
    answers, fees = follow("A REST service", tmp_path, {"http://127.0.0.1:8000": service})
    assert answers == '{"tags":null}{"text":"owls","steps":0,"dry":false}'
    assert fees == [("create_job_jobs_post", 5000)]


def test_the_guide_for_an_mcp_server(mcp_server, tmp_path):
    answers, fees = follow("An MCP server", tmp_path, {"http://127.0.0.1:8000": mcp_server})
    assert json.loads(answers)["structuredContent"] == {"found": "all about owls", "words": 1}
    assert fees == [("search", 5000)]


def test_every_operation_of_a_fastapi_service(service, run, deploy, tmp_path):
    file = tmp_path / "manifest.json"
    importing = "import", "--openapi", f"{service}/openapi.json", "--into", file
    run(*importing, "--price", "*=9", "--price", "list*=0", "--price", "create*=500")
    file.write_text(file.read_text().replace("{name}", "{name...}"))
    assert run(*importing).stderr == "Nothing has changed.\n"
    assert run("lint", file).stderr == ""
    manager = deploy(manifest=json.loads(file.read_text()), load={"upstream": service})

    trust = {"ca": manager.ca, "allow_simulated": True, "token": manager.token()}
    with Client(manager.url, consent=Consent(max_price=500), **trust) as client:
        tools = {tool.name.split("_")[0]: tool for tool in client.tools()}
        for name, arguments, answer, credits in [
            ("list", {"tags": ["red", "blue"]}, {"tags": ["red", "blue"]}, 0),
            ("create", TREE | {"dry": True}, {"text": "a", "steps": 1, "dry": True}, 500),
            ("replace", {"id": 7, "text": "b"}, {"id": 7, "text": "b"}, 9),
            ("cancel", {"id": 7}, {"cancelled": 7}, 9),
            ("cancel", {"id": 8}, {"detail": "Not Found"}, 0),
            ("add", {"body": [1, 2]}, 3, 9),
            ("greet", {"name": "Zoë & co"}, "Hello, Zoë & co", 9),
            ("transcribe", {"audio": "AP8=", "language": "cy"}, ["cy", ["audio", "00ff"]], 9),
            ("read", {"name": "a/b.txt"}, "a/b.txt", 9),
        ]:
            Draft202012Validator(tools[name].input_schema).validate(arguments)
            response = client.call(tools[name].name, arguments)
            assert (response.json(), response.charged) == (answer, credits)
        files = {"audio": ("é.wav", b"\r\n--"), "more": [b"1", b"2"]}
        heard = client.call(tools["transcribe"].name, {"language": "fr"}, files=files).json()
        assert heard == ["fr", ["é.wav", "0d0a2d2d"], ["more", "31"], ["more", "32"]]
        assert client.request("GET", "/docs").refusal == "undeclared_route"

    wrong = {"text": "a", "steps": [{"text": "b", "steps": [{"text": "c", "speed": "warp"}]}]}
    assert not Draft202012Validator(tools["create"].input_schema).is_valid(wrong)
    listed = {tool.name: tool for tool in over_mcp(manager, lambda host: host.list_tools()).tools}
    assert listed["create_job_jobs_post"].input_schema == tools["create"].input_schema
    names = [fee["function"].split("_")[0] for fee in manager.fees()]
    assert names == "create replace cancel add greet transcribe read transcribe".split()


def test_an_mcp_server_is_sold_by_the_tool(mcp_server, run, deploy):
    imported = run("import", "--mcp", f"{mcp_server}/mcp/", "--price", "search=5000")
    document = json.loads(imported.stdout)
    assert document["x-privasys"] == {"mcp": "/mcp", "undeclared": "deny"}
    tools = {tool["name"]: tool for tool in document["tools"]}
    assert tools["search"]["description"] == "Searches the library."
    assert tools["local"]["inputSchema"]["properties"]["region"]["x-mcp-header"] == "Region"

    manager = deploy(manifest=document, load={"upstream": mcp_server})

    def call(name, **arguments):
        return over_mcp(manager, lambda host: host.call_tool(name, arguments, meta=APPROVED))

    found, failed = call("search", query="owls"), call("search", query="nothing")
    free = call("status")
    assert found.structured_content["found"] == "all about owls" and failed.is_error
    assert free.structured_content["searches"][-2:] == ["owls", "nothing"]
    assert [(fee["function"], fee["credits"]) for fee in manager.fees()] == [("search", 5000)]


def test_a_server_with_no_handshake_and_several_pages(run):
    def answer(seen):
        request = json.loads(seen.body)
        if seen.header("mcp-method") != "tools/list":
            return seen.answer(400)
        cursor = request["params"].get("cursor", "")
        page = {"tools": [{"name": f"tool{cursor}"}], "nextCursor": pages[cursor]}
        result = json.dumps({"id": request["id"], "result": page}).encode()
        seen.start_stream()  # which it leaves open
        return seen.chunk(b'data:\n\ndata: {"method":"log"}\n\ndata: %b\r\n\r\n' % result)

    server = ScriptedApp()
    server.script = answer
    try:
        pages = {"": "2", "2": None}
        tools = json.loads(run("import", "--mcp", server.url + "/mcp").stdout)["tools"]
        assert [tool["name"] for tool in tools] == ["tool", "tool2"]
        pages["2"] = "2"
        assert "does not end" in run("import", "--mcp", server.url + "/mcp").stderr
    finally:
        server.stop()
    assert "cannot read" in run("import", "--mcp", server.url + "/mcp").stderr


def test_a_url_of_the_wrong_kind(service, run):
    for option, url, complaint in [
        ("--mcp", f"{service}/sse", "Streamable HTTP endpoint"),
        ("--mcp", "localhost:1/mcp", "is not a URL"),
        ("--openapi", f"{service}/docs", "this is a web page"),
        ("--openapi", f"{service}/jobs", "no OpenAPI description"),
        ("--openapi", f"{service}/absent", "answered 404"),
    ]:
        result = run("import", option, url)
        assert (result.exit_code, result.stdout) == (1, "") and complaint in result.stderr
