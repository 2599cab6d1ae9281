"""Importing again, into a manifest that its author has edited."""

import json
import os

import pytest

from tests.support.manifests import tool
from tollhouse.manifest.files import read_manifest_file

QUERY = {"parameters": [{"name": "q", "in": "query"}]}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "manifest.json"


@pytest.fixture
def update(run, describe, file):
    """Gives what is shown, and each tool's endpoint and enforced price."""

    def update(tools, paths, *options, **top):
        file.write_text(json.dumps({"tools": tools, **top}))
        result = run(*describe(paths), "--into", file, *options)
        assert (result.exit_code, result.stdout) == (0, ""), result.stderr
        enforced = read_manifest_file(file)[1].tools
        prices = {t.name: (t.endpoint, t.price.credits if t.price else 0) for t in enforced}
        return result.stderr.splitlines(), prices

    return update


def test_the_authors_rules_stay_and_each_change_is_shown(update, file):
    tools = [
        tool("/jobs", 500, "authenticated", name="make", role="action"),
        tool("/old", 7, name="moved", method="GET"),
        tool("/hidden", 9),
    ]
    paths = {
        "/jobs": {"post": QUERY | {"x-privasys": {"price": {"credits": 1}}}, "get": {}},
        "/new": {"get": {"operationId": "moved"}, "put": {}},
        "/fresh": {"get": {"operationId": "make"}},
    }
    top = {"x-privasys": {"env": ["KEY"]}, "configure": {"endpoint": "/setup"}}
    shown, prices = update(tools, paths, **top)
    assert shown == [
        'Set undeclared to "deny"',
        'Changed "make": method, inputSchema, in',
        'Changed "moved": endpoint, inputSchema',
        'Added "get_jobs" (GET /jobs): 500 credits (£0.0005)',
        'Added "put_new" (PUT /new): free',
        'Added "make_2" (GET /fresh): free',
        'Note: "make" keeps its price, {"credits": 500}; the description says {"credits": 1}',
        'Note: "/hidden" is kept, though the service does not list it',
    ]
    assert (prices["moved"], prices["/hidden"]) == (("/new", 7), ("/hidden", 9))
    saved = json.loads(file.read_text())
    assert (saved["x-privasys"]["env"], saved["configure"]) == (["KEY"], top["configure"])
    assert saved["tools"][0]["role"] == "action"
    assert saved["tools"][0]["x-privasys"] == tools[0]["x-privasys"] | {"in": {"q": "query"}}


def test_a_new_method_takes_no_calls_from_a_priced_rest_of_a_path(update):
    tools = [tool("/files/{path...}", 5, name="read", method="GET")]
    _, prices = update(tools, {"/files/{name}": {"get": {}, "delete": {}}})
    assert list(prices.values()) == [("/files/{name...}", 5)] * 2


def test_tools_that_a_string_tells_apart_all_follow_their_operation(update, file):
    tools = [tool("/chat", n, name=name, description=name) for n, name in ((1, "s"), (9, "l"))]
    for each in tools:
        each["x-privasys"]["when"] = {"/model": each["name"]}
    _, prices = update(tools, {"/chat": {"post": QUERY | {"summary": "Chat"}}})
    assert prices == {"s": ("/chat", 1), "l": ("/chat", 9)}
    saved = json.loads(file.read_text())["tools"]
    assert [(t["description"], *t["inputSchema"]["properties"]) for t in saved] == [
        ("s", "q"),
        ("l", "q"),
    ]


def test_a_price_on_the_command_line_is_shown_as_a_change(update):
    shown, prices = update([tool("/a", 5, name="a")], {"/a": {"post": {}}}, "--price", "a=0")
    assert 'Repriced "a" from 5 credits (£0.000005) to free' in shown and prices["a"][1] == 0


def test_no_failure_touches_the_file(run, describe, file, monkeypatch):
    def full(_descriptor):
        raise OSError(28, "No space left on device")

    def fails(text, paths, complaint, *options):
        file.write_text(text)
        result = run(*describe(paths), "--into", file, *options)
        assert result.exit_code == 1 and complaint in result.stderr
        assert file.read_text() == text
        assert sorted(os.listdir(file.parent)) == ["manifest.json", "openapi.json"]

    good, paths = json.dumps({"tools": [tool("/a", 5, "owner")]}), {"/a": {"post": {}}}
    fails(good + ",", paths, "not JSON")
    fails('{"openapi": "3.1.0"}', paths, "is an OpenAPI description")
    fails(good, {}, "nothing to sell")
    fails(good, {"/a": {"get": {"x-privasys": {"auth": "public"}}}}, "would not load")
    fails(good, paths, "no tool's name fits", "--price", "b=1")
    monkeypatch.setattr(os, "fsync", full)
    fails(good, paths, "No space left")


def test_a_link_and_a_mode_are_kept_and_an_unchanged_file_is_not_written(run, describe, file):
    (real := file.with_name("real.json")).write_text("{}")
    real.chmod(0o600)
    file.symlink_to(real)
    importing = *describe({"/a": {"post": {}}}), "--into", file
    run(*importing)
    assert file.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    real.write_text(compact := json.dumps(json.loads(real.read_text())))
    assert (run(*importing).stderr, real.read_text()) == ("Nothing has changed.\n", compact)
