"""Prices by method, and endpoints that take the rest of the path."""

import itertools
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.manifests import manifest_of, tool
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.lint import problems
from tollhouse.manifest.overrides import has_override
from tollhouse.manifest.routes import route_key
from tollhouse.manifest.served import read_served, serve_manifest
from tollhouse.manifest.when import Unclear

METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE")
METERED = {"max": 9000, "meters": [{"unit": "events", "credits": 1}]}


def by(method, credits=None, endpoint="/jobs", **rules):
    entry = tool(endpoint, credits, name=f"{method} {endpoint}", method=method)
    entry["x-privasys"] |= rules
    return entry


def served(manifest):
    load = {"name": "a", "issuer": "", "audience": "", "port": 1, "configure": None}
    return read_served(serve_manifest(manifest, command=[], volumes=[], owners=[], **load))


def charge(manifest, method, target="/jobs", body=b"", headers=()):
    route = manifest.route(route_key(target.partition("?")[0]))
    if route.needs_choice(method):
        body = body if route.needs_body(method) else b""
        route = route.chosen(method, target, headers, "", body)
    return route.priced.price.most if route.priced else 0


def test_each_method_has_its_price_and_any_other_the_dearest():
    manifest = manifest_of(by("GET", 0), by("POST", 50), by("DELETE", 7), by("PUT"))
    assert [charge(manifest, method) for method in METHODS] == [0, 50, 50, 50, 7]
    assert [t.shares_price for t in manifest.tools] == [False, False, False, True]
    assert charge(pickle.loads(pickle.dumps(manifest)), "DELETE", "//Jobs.json") == 7


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.tuples(st.sampled_from([None, *METHODS]), st.sampled_from([None, 0, 5, 9]))))
def test_old_prices_stand_and_the_client_reads_what_the_manager_charges(declared):
    stated = {credits for _, credits in declared if credits is not None}
    try:
        manifest = manifest_of(*itertools.starmap(by, declared))
    except ManifestError:
        assert len(stated) > 1
        return
    copy = served(manifest)
    charges = [charge(manifest, method) for method in METHODS]
    assert [charge(copy.manifest, method) for method in METHODS] == charges
    assert copy.manifest.tools == manifest.tools
    assert copy.document["version"] == (2 if len(stated) > 1 else 1)
    if len(stated) < 2:  # all that the first release would load
        assert set(charges) == (stated or {0})
    for each in manifest.tools:
        assert charge(manifest, each.method or "POST") == (each.price.most if each.price else 0)


@pytest.mark.parametrize("other", [tool("/jobs", 9), by("GET", 9)])
def test_prices_that_no_method_tells_apart_fail_the_load(other):
    with pytest.raises(ManifestError, match="give each its own `method`"):
        manifest_of(by("GET", 0), other)


@pytest.mark.parametrize(
    "text",
    [
        *(b"_method=PUT", b"a=1;.METHOD=PUT", b"a&%5F%6dethod=PUT", b"+_method[]=PUT"),
        *(b"%20_method%00x=PUT", b'{"\\u005fmethod" : "PUT"}', b"form-data; name=_method\r\n"),
        *(b'form-data; name="_m\\ethod"', b"name*=utf-8''_method\r\n"),
    ],
)
def test_spellings_of_an_override(text):
    assert has_override([], "/", text) and has_override([], "/?" + text.decode(), b"")


@pytest.mark.parametrize(
    "text", [b"method=x", b"payment_method=card", b'{"a":"x.method = _methods"}', b"_method_=1"]
)
def test_what_is_no_override(text):
    assert not has_override([b"x-method"], "/_method?" + text.decode(), text)


@pytest.mark.parametrize(
    "dearest",
    [METERED, {"credits": 90, "failed_if": "/e"}, {"credits": 90, "free_for": ["wallet"]}],
)
def test_a_dearest_price_that_could_come_to_less_buys_no_other_method(dearest):
    manifest = manifest_of(by("GET", price=dearest), by("POST", 50))
    assert charge(manifest, "POST") == 50
    for method, target in (("POST", "/jobs?_method=POST"), ("PUT", "/jobs")):
        with pytest.raises(Unclear, match="one of GET, POST, with no override"):
            charge(manifest, method, target)
    assert charge(manifest_of(by("GET", 0), by("POST", price=METERED)), "PUT") == 9000


def test_a_method_and_then_a_string_choose():
    models = [by("POST", n, when={"/model": name}) for n, name in ((1, "s"), (9, "l"))]
    manifest = manifest_of(*models, by("GET", 0), by("DELETE"))
    for each in (manifest, served(manifest).manifest):
        assert [charge(each, m, body=b'{"model":"s"}') for m in METHODS] == [0, 1, 9, 9, 9]
        assert charge(each, "POST", body=b'{"model":"s"}', headers=[b"x-http-method"]) == 9


def test_overlapping_routes_are_compared_for_each_method():
    first = by("GET", 0, "/a/{x}"), by("POST", 5, "/a/{x}")
    manifest = manifest_of(*first, by("GET", 2, "/{y}/b"), by("DELETE", 8, "/{y}/b"))
    assert [charge(manifest, method, "/a/b") for method in METHODS] == [2, 8, 8, 8, 8]
    assert charge(manifest_of(*first, tool("/{y}/b", 3)), "GET", "/a/b") == 3


@pytest.mark.parametrize("free", [by("GET", 0), by("POST", 0, when={"/m": "free"})])
def test_a_free_choice_is_no_way_into_an_undeclared_route(free):
    manifest = manifest_of(free, by("POST", 5, when={"/m": "paid"}))
    assert not manifest.route(route_key("/hidden/../jobs")).declared


FILES = manifest_of(
    tool("/files/{path...}", 5),
    tool("/files/index"),
    tool("/files/public/{path...}"),
    tool("/files/{a}/meta", 1),
    tool("/files/public/a/dear", 70),
)


@pytest.mark.parametrize(
    ("path", "credits"),
    [
        *(("/files/", 5), ("/files/a", 5), ("/FILES/a/b.c/d", 5), ("/files/a%2Fb", 5)),
        *(("/files/index", 0), ("/files/index/a", 5), ("/files/index.json", 5)),
        *(("/files/public/a/b", 0), ("/files/public/../a", 5), ("/files/a/meta", 1)),
        *(("/files/public/a/dear.json", 70), ("/files/a/meta/b", 5), ("/other/a", 0)),
    ],
)
def test_the_rest_of_a_path(path, credits):
    assert charge(FILES, "GET", path) == charge(served(FILES).manifest, "GET", path) == credits


def test_lint_fails_if_another_methods_parameter_would_take_the_calls():
    read = by("GET", 5, "/files/{path...}")
    assert "in both" in problems(manifest_of(read, by("DELETE", 0, "/files/{path}")))[0]
    assert problems(manifest_of(read, by("DELETE", 0, "/files/{path...}"))) == []


def test_the_rest_comes_last_and_no_surface_may_open_it():
    assert "at the end" in manifest_of(tool("/{path...}/a", 5)).ignored[0]
    for surfaces in (
        {"static": ["/files/a/b/c"]},
        {"static": ["/files"]},
        {"public": [{"method": "GET", "path": "/files/a/b"}]},
    ):
        with pytest.raises(ManifestError, match="covers"):
            manifest_of(tool("/files/{path...}", 5), surfaces=surfaces)
    assert manifest_of(tool("/files/{path...}", 5), surfaces={"static": ["/", "/a"]}).surfaces


@pytest.mark.parametrize(
    ("entry", "version"),
    [
        (by("GET", 5, "/a/{id}", **{"in": {"id": "path", "q": "query"}}), 1),
        (by("POST", 5, **{"in": {"a": "body"}}), 1),
        (by("POST", 5, **{"in": {"q": "query"}}), 2),
        (by("GET", 5, "/a/{path...}"), 2),
    ],
)
def test_version_2_is_served_only_if_an_older_reader_would_go_wrong(entry, version):
    assert served(manifest_of(entry)).document["version"] == version


@pytest.mark.parametrize(
    ("method", "rules", "complaint"),
    [
        ("POST", {"in": {"a": "header"}}, "one of path, query"),
        ("POST", {"in": {"a": "path"}}, "the endpoint has that parameter"),
        ("POST", {"in": {"id": "query"}}, "the endpoint has that parameter"),
        ("GET", {"in": {"a": "file"}}, "needs a body"),
        ("POST", {"in": {"a": "whole_body", "b": "file"}}, "nothing in the body"),
        ("POST", {"in": {"a": "file"}, "when": {"/m": "s"}}, "needs a JSON body"),
    ],
)
def test_places_that_cannot_be_used_fail_the_load(method, rules, complaint):
    with pytest.raises(ManifestError, match=complaint):
        manifest_of(by(method, 5, "/a/{id}", **rules))
