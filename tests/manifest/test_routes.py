import itertools
import pickle
import posixpath
import re
from urllib.parse import unquote, urljoin, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.manifests import manifest_of, tool
from tollhouse.manifest.routes import BadPath, decoded_path, route_key

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)

SHOP = manifest_of(
    tool("/browse", 5000),
    tool("/api/browse", 5000),
    tool("/browse.help"),
    tool("/free"),
    tool("/items/{id}", 300),
    tool("/items/list"),
    tool("/items/{id}/info"),
    tool("/files/{name}"),
    tool("/files/export", 70),
    tool("/risk", 9),
)


def charge(path, manifest=SHOP):
    priced = manifest.route(route_key(path)).priced
    return priced.price.credits if priced else 0


@pytest.mark.parametrize(
    "path",
    [
        *("/browse", "//browse", "/browse/", "/BROWSE", "/%62rowse", "/x/../browse", "/browse;a"),
        *("/browse\\", "/browse.json", "/api%2Fbrowse", "/.well-known/../browse", "/browse;a=1"),
        *("/browse.a%2Fb", "/browse.", "/browse.a/b", "/../browse", "/%2e%2E/browse", "\\browse"),
        *("/api;v=1/browse", "/x/..;/browse", "/__privasys/../browse", "/browse.help.json"),
        "/browse%20",  # to a router that trims segments
        "/brow%C5%BFe",  # a long s, to a router that compares in upper case
        "//host/browse",  # to an app that parses the target as a URL
        "/browse//..",  # to one that resolves dots before it collapses slashes
        "/browse;%2F..%2Ffree",  # to one that cuts parameters before it decodes
        "/browse.x%2F..%2Ffree",  # to one that routes before it decodes
    ],
)
def test_every_spelling_is_priced(path):
    assert charge(path) == 5000


@pytest.mark.parametrize(
    "path",
    ["/browser", "/browse/x", "/%2562rowse", "/", "/browse.help", "/Browse.Help/", "/a/browse"],
)
def test_other_routes_are_free(path):
    assert charge(path) == 0


@pytest.mark.parametrize("path", ["/ris%E2%84%AA", "/r%C4%B0sk", "/r%C4%B1sk"])
def test_letters_that_some_routers_take_for_ascii(path):
    assert charge(path) == 9


@pytest.mark.parametrize(
    ("path", "credits"),
    [
        ("/items/7", 300),
        ("/items/7.json", 300),
        ("/items/a%2Fb%2Fc", 300),
        ("/items/a\\b", 300),
        ("/items/;x", 300),
        ("/items/%20", 300),
        ("/items/%2e%2e", 300),
        ("/items/x%2F..%2Flist", 300),
        ("/items/list.json", 300),
        ("/items", 0),
        ("/items/", 0),
        ("/items/list", 0),
        ("/items/7/info", 0),
        ("/items/a.b/info", 0),
        ("/items/7/other", 0),
        ("/files/a", 0),
        ("/files/export", 70),
        ("/files/export.csv", 70),
    ],
)
def test_templates(path, credits):
    assert charge(path) == credits


def test_of_two_equally_close_matches_the_dearer_applies():
    manifest = manifest_of(tool("/a/{x}", 1), tool("/{y}/b", 2), tool("/f", 4), tool("/f.g", 3))
    assert [charge(p, manifest) for p in ("/a/b", "/a/c", "/f.g", "/f.g.h")] == [2, 1, 3, 4]


def test_a_template_is_priced_even_under_well_known():
    assert charge("/.well-known/browse", manifest_of(tool("/{tenant}/browse", 5))) == 5


def test_the_root_has_no_formats():
    manifest = manifest_of(tool("/", 5))
    assert [charge(p, manifest) for p in ("/", "//", "/.json", "/x")] == [5, 5, 0, 0]


def test_an_endpoint_is_normalised_as_a_path_is():
    manifest = manifest_of(tool("Browse/", 5), tool("/caf%C3%A9", 6))
    assert [charge(p, manifest) for p in ("/browse", "/CAFÉ")] == [5, 6]


@pytest.mark.parametrize(
    "path",
    [
        *("/%", "/%6", "/%zz", "/%u0062rowse", "/browse%00", "/browse%0A", "/bro%FFwse"),
        *("/%C0%AF", "/bro\udcffwse", "/browse\n", "/%61" * 300, "/" + "%61" * 3000),
    ],
)
def test_paths_with_no_safe_meaning(path):
    with pytest.raises(BadPath):
        route_key(path)


def test_a_path_that_could_reach_two_different_rules_is_refused():
    manifest = manifest_of(
        *(tool("/a", 1), tool("/b", 2), tool("/c", auth="role(c)"), tool("/d", auth="owner")),
        tool("/e", auth="authenticated"),
    )
    for path in ("/a.x%2F..%2Fb", "/d.x%2F..%2Fc"):
        with pytest.raises(BadPath, match="two routes"):
            manifest.route(route_key(path))
    assert manifest.route(route_key("/d.x%2F..%2Fe")).guarded.name == "/d"


def test_overlapping_templates_cannot_make_a_search_explode():
    endpoints = ("/" + "/".join(parts) for parts in itertools.product(["a", "{x}"], repeat=6))
    manifest = manifest_of(*(tool(endpoint, 1) for endpoint in endpoints))
    assert charge("/b/b/b/a/a/a", manifest) == 1
    with pytest.raises(BadPath, match="fits more than"):
        charge("/a/a/a/a/a/a/a", manifest)


def test_what_counts_as_declared():
    manifest = manifest_of(
        tool("/browse", 5),
        tool("/free"),
        configure={"endpoint": "/configure", "status_path": "/status"},
        surfaces={"static": ["/assets"]},
    )
    declared = ["/FREE/", "/x/../browse", "/configure", "/status", "/assets/a", "/healthz"]
    for path in [*declared, "/.well-known/x"]:
        assert manifest.route(route_key(path)).declared, path
    for path in ("/", "/other", "/free/x", "/hidden/../free", "/.well-known/../hidden"):
        assert not manifest.route(route_key(path)).declared, path


def test_configure_matches_every_spelling():
    configure = manifest_of(configure={"endpoint": "/configure"}).configure
    for path in ("/Configure/", "/configure.json", "/configure;%2F..%2Fx"):
        assert configure.matches(route_key(path)), path
    assert not configure.matches(route_key("/configured"))


def test_keys_and_manifests_survive_pickling():
    key = pickle.loads(pickle.dumps(route_key("/items/a%2Fb%2Fc")))
    assert pickle.loads(pickle.dumps(SHOP)).route(key).priced.name == "/items/{id}"


def test_decoding_happens_once_and_keeps_case():
    assert decoded_path("/%2562/A%2fb") == "/%62/A/b"


PIECES = ["/", "/", "/", "browse", "items", "list", "free", "x", "..", ".", ";", "\\", "%2F"]
PIECES += ["%2e%2e", "%3B", "%5C", ".json", "%20", "BROWSE"]
paths = st.lists(st.sampled_from(PIECES), max_size=7).map(lambda pieces: "/" + "".join(pieces))


def cut(path):
    return re.sub(r";[^/]*", "", path)


# How several kinds of server find a path's segments, written with the standard library's tools.
SERVERS = [
    lambda path: [unquote(segment) for segment in path.split("/")],
    lambda path: unquote(path).split("/"),
    lambda path: posixpath.normpath(unquote(path)).split("/"),
    lambda path: posixpath.normpath(unquote(cut(path))).split("/"),
    lambda path: posixpath.normpath(cut(unquote(path).replace("\\", "/"))).split("/"),
    lambda path: [unquote(s) for s in urlsplit(urljoin("//h", path)).path.split("/")],
]


@seeded
@given(paths)
def test_no_server_reaches_a_priced_route_for_free(path):
    try:
        charged = charge(path)
    except BadPath:
        return
    for server in SERVERS:
        match [segment.lower() for segment in server(path) if segment]:
            case ["browse" | "browse.json"]:
                assert charged == 5000
            case ["items", item] if item.strip() != "list":
                assert charged == 300


@seeded
@given(st.text("abZ019/._~-;\\", max_size=30))
def test_the_key_is_that_of_the_wire_format(text):
    path = posixpath.normpath("/" + cut(text.replace("\\", "/")).lstrip("/"))
    assert route_key("/" + text) == path.lower()


@seeded
@given(st.text(max_size=30) | paths)
def test_any_text_gives_a_route_or_a_refusal(path):
    try:
        key = route_key(path)
        SHOP.route(key)
    except BadPath:
        return
    assert key.startswith("/")
    assert not {".", ".."} & set(key.split("/"))
