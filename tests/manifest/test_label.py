import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.manifests import manifest_of, tool
from tests.support.shared import shared_data
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.label import LABEL, encode_label, read_labels
from tollhouse.manifest.model import Access, Configure, Manifest
from tollhouse.manifest.money import pounds
from tollhouse.manifest.price import Price
from tollhouse.manifest.routes import route_key
from tollhouse.manifest.served import owners_hash, read_served, serve_manifest


def with_rules(rules):
    return f'{{"tools": [{{"name": "browse", "endpoint": "/browse", "x-privasys": {rules}}}]}}'


def read(text):
    return read_labels({LABEL: text})


PRICED = with_rules('{"price": {"credits": 5000}}')


def serve(manifest, **changes):
    load = {"name": "app", "issuer": "https://id.example", "audience": "aud", "port": 8000}
    load |= {"command": ["run"], "volumes": [], "owners": [], "configure": manifest.configure}
    return serve_manifest(manifest, **load | changes)


@pytest.mark.parametrize(
    ("name", "prices", "configure"),
    [
        ("confidential-ai", {}, Configure("POST", "/v1/models/load", optional=True)),
        ("dependency-provider", {}, None),
        ("drive", {}, Configure("POST", "/configure", optional=True)),
        ("example-with-config", {}, Configure("POST", "/configure")),
        ("fixproof-holder", {"fee_ping": Price(1000)}, None),
        (
            "identity-verifier",
            {"verify_identity": Price(100000, free_for_wallet=True)},
            Configure("POST", "/configure"),
        ),
        ("lightpanda", {}, Configure("POST", "/configure", optional=True)),
        ("web", {}, None),
    ],
)
def test_real_manifests(name, prices, configure):
    source = shared_data(f"manifests/{name}.json").read_bytes()
    manifest = read(base64.b64encode(source).decode())
    assert manifest == read(source.decode())
    assert {tool.name: tool.price for tool in manifest.tools if tool.price} == prices
    assert (manifest.configure, manifest.ignored) == (configure, ())
    served = read_served(serve(manifest)).manifest
    assert (served.tools, served.surfaces) == (manifest.tools, manifest.surfaces)


@pytest.mark.parametrize("labels", [None, {}, {"other": "x"}])
def test_no_label_is_free(labels):
    assert read_labels(labels) == Manifest()


@pytest.mark.parametrize(
    "label",
    [
        PRICED,
        f"\ufeff {PRICED}\r\n",
        base64.b64encode(PRICED.encode("utf-8-sig")).decode(),
        base64.encodebytes(PRICED.encode()).decode(),
        encode_label({**json.loads(PRICED), "notes": "x" * 57_000}),
        with_rules('{"price": {"credits": 5000.0}}'),
        with_rules('{"price": {"credits": 5e3, "payer": ""}}'),
    ],
    ids=["json", "spaced", "bom", "wrapped", "76 KB", "float", "exponent"],
)
def test_forms_of_one_label(label):
    manifest = read(label)
    assert (manifest.tools[0].price, manifest.ignored) == (Price(5000), ())


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        (PRICED.replace('"', ""), "quotes stripped"),
        (PRICED[:-1], "not valid JSON"),
        ("", "empty"),
        ("$MANIFEST", "neither JSON nor base64"),
        (base64.b64encode(b"\xff\xfe").decode(), "neither JSON nor base64"),
        ("[]", "must be an object"),
        ('{"tools": {}}', "`tools` must be a list"),
        ('{"tools": [{"endpoint": "/a"}]}', r"`tools\[0\].name` must be"),
        ('{"tools": [{"name": " "}]}', r"`tools\[0\].name` must be"),
        ('{"tools": [], "tools": []}', '"tools" appears twice'),
        ('{"Tools": []}', "write `tools`"),
        ('{"a": NaN}', "not a JSON number"),
        ('{"a": 1e999}', "out of range"),
        ('{"a": 1e-99999999999999999999}', "out of range"),
        ('{"a": ' + "9" * 5000 + "}", "out of range"),
        ('{"a": "\\ud800"}', "surrogate"),
        ('{"a":' + "[" * 64 + "]" * 64 + "}", "nested more than 64"),
        ("[" * 500_000, "nested more than 64"),
        (" " * 2**20 + "{}", "longer than 1048576"),
        ('{"x-privasys": {"undeclared": "block"}}', "undeclared` must be"),
    ],
    ids=lambda value: value[:30],
)
def test_unreadable_labels(label, cause):
    with pytest.raises(ManifestError, match=cause):
        read(label)


def test_limits_can_be_met_and_moved():
    deep = '{"a":' + "[" * 63 + "]" * 63 + "}"
    assert read(deep) == Manifest()
    with pytest.raises(ManifestError, match="nested more than 8"):
        read_labels({LABEL: deep}, max_depth=8)
    with pytest.raises(ManifestError, match="longer than 10"):
        read_labels({LABEL: deep}, max_bytes=10)


@pytest.mark.parametrize(
    ("rules", "field"),
    [
        *(
            (f'{{"price": {{"credits": {credits}}}}}', "price.credits")
            for credits in ('"5000"', -1, "true", "null", 1.5, 2**53, "5000.00000000000000001")
        ),
        ('{"price": {"credits": 1, "credits": 2}}', "price.credits"),
        ('{"price": {"credits": 1}, "price": {"credits": 2}}', "price"),
        ('{"price": {"credit": 1}}', "price.credit"),
        ('{"price": {"credits": 1, "payer": 1}}', "price.payer"),
        ('{"price": {"credits": 1, "free_for": "wallet"}}', "price.free_for"),
        ('{"price": 5000}', "price"),
        ('{"Auth": "owner"}', "Auth"),
        *(
            (f'{{"auth": {auth}}}', "auth")
            for auth in ('"admin"', '"role()"', '"role(a,)"', '"role(a"', "true", '["owner"]')
        ),
    ],
)
def test_a_bad_rule_names_its_tool_and_field(rules, field):
    with pytest.raises(ManifestError, match=f'tool "browse": .*x-privasys.{field}'):
        read(with_rules(rules))


@pytest.mark.parametrize(
    ("rule", "access"),
    [
        ("Public", None),
        (" AUTHENTICATED ", Access("authenticated")),
        ("owner", Access("owner")),
        ("Role ( A,b , A )", Access("role", ("A", "b"))),
    ],
)
def test_access_rules(rule, access):
    assert manifest_of(tool("/a", auth=rule)).tools[0].access == access


@pytest.mark.parametrize("endpoint", ["", "a", "/", "/a/..", "/a?b", "/a/:id", "/%zz"])
def test_a_guard_that_could_not_be_enforced_fails_the_load(endpoint):
    with pytest.raises(ManifestError, match='tool "t": `endpoint` must be a path'):
        manifest_of(tool(endpoint, auth="owner", name="t"))


@pytest.mark.parametrize(
    "other",
    [tool("/Items/{x}/", 6), tool("/items/{x}", 0), tool("/items/{x}", auth="public")],
)
def test_two_rules_for_one_route_fail_the_load(other):
    with pytest.raises(ManifestError, match="same route"):
        manifest_of(tool("/items/{id}", 5, "owner"), other)


def test_a_tool_on_a_priced_route_shows_the_price_that_applies():
    manifest = manifest_of(tool("/a", name="read"), tool("/a", 5, "owner", name="write"))
    assert [(t.price, t.access) for t in manifest.tools] == [(Price(5), Access("owner"))] * 2
    assert manifest.route(route_key("/a")).priced.name == "write"


@pytest.mark.parametrize(
    ("entry", "remark"),
    [
        ({"x-privasys": {"price": {"credits": 5, "payer": "sponsor"}}}, "only callers pay"),
        ({"x-privasys": {"price": {"payer": "caller"}}}, "credits` is missing"),
        ({"x-privasys": {"prize": {"credits": 5}}}, "did you mean `price`"),
        ({"x-privasys": {"credits": 5}}, "belongs in `price`"),
        ({"x-privasys": {}, "x-privasis": {"price": {"credits": 5}}}, "mean `x-privasys`"),
        ({"x-privasys": {}, "price": {"credits": 5}}, "belongs in the tool's"),
        ({"x-privasys": {}, "inputSchema": {"x-privasys": {"price": {}}}}, "belongs in"),
        ({"role": "config"}, "configuring an app"),
        ({"endpoint": "/Setup/"}, "configuring an app"),
        ({"endpoint": "/.well-known/a"}, "always free"),
        ({"endpoint": "/__privasys/a"}, "always free"),
        *(({"endpoint": e}, "not a path") for e in ("", "/a?b=1", "http://h/a", "POST /a")),
        *(({"endpoint": e}, "whole segment") for e in ("/a/:id", "/a/<id>", "/a/*", "/{a}.json")),
    ],
)
def test_a_price_that_is_not_collected_is_reported_and_not_advertised(entry, remark):
    manifest = manifest_of(tool("/a", 5, name="t") | entry, configure={"endpoint": "/setup"})
    [ignored] = manifest.ignored
    assert ignored.startswith('tool "t"')
    assert remark in ignored
    assert manifest.tools[0].price is None
    assert b"credits" not in serve(manifest)


def test_an_unknown_exemption_is_reported_and_the_price_stands():
    manifest = read(with_rules('{"price": {"credits": 5, "free_for": ["walet"]}}'))
    assert manifest.tools[0].price == Price(5)
    assert "exempts nobody" in manifest.ignored[0]


@pytest.mark.parametrize(
    ("document", "configure"),
    [
        ({"configure": {"endpoint": "/c"}}, Configure("POST", "/c")),
        ({"configure": {"endpoint": "/c", "optional": True}}, Configure("POST", "/c", True)),
        ({"configure": {"endpoint": "/c", "readiness_path": "/r"}}, Configure("POST", "/c", True)),
        ({"config_api": {"method": "put", "path": "/c"}}, Configure("PUT", "/c")),
        ({"tools": [tool("/c", role="config")]}, Configure("POST", "/c")),
    ],
)
def test_forms_of_configure(document, configure):
    assert read(json.dumps(document)).configure == configure


@pytest.mark.parametrize(
    "document",
    [
        {"configure": {"title": "no endpoint"}},
        {"configure": {"endpoint": "/"}},
        {"configure": {"endpoint": "/c", "optional": "yes"}},
        {"configure": {"endpoint": "/c"}, "config_api": {"path": "/d"}},
    ],
)
def test_a_bad_configure_fails_the_load(document):
    with pytest.raises(ManifestError, match="`configure"):
        read(json.dumps(document))


def test_messages_keep_the_authors_text_harmless():
    with pytest.raises(ManifestError) as caught:
        read(with_rules(json.dumps({"price": {"\x1b[2J" + "x" * 999: 1}})))
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 300


def test_the_served_manifest_states_what_is_enforced():
    manifest = manifest_of(tool("/a", 5, "role(x)"), **{"x-privasys": {"undeclared": "deny"}})
    body = serve(manifest, owners=["b", "a"], configure=Configure("PUT", "/a"), extra={"k": 1})
    served = read_served(body)
    assert served.manifest.route(route_key("/A")).priced.price == Price(5)
    assert served.manifest.tools == manifest.tools
    assert served.manifest.configure == Configure("PUT", "/a")
    assert served.manifest.deny_undeclared
    assert (served.issuer, served.command) == ("https://id.example", ("run",))
    assert served.document["k"] == 1
    assert served.document["owners_hash"] == owners_hash(["a", "b"]) != owners_hash(["a,b"])


@pytest.mark.parametrize("body", [b'{"version": 3}', b"\xff", b"[]", b""])
def test_an_unreadable_served_manifest(body):
    with pytest.raises(ManifestError, match="served manifest cannot be read"):
        read_served(body)


def test_pounds():
    amounts = [0, 1, 5000, 1_500_000, -2_000_000_000]
    assert list(map(pounds, amounts)) == ["£0.00", "£0.000001", "£0.005", "£1.50", "-£2,000.00"]


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.integers(0, len(PRICED)), st.integers(0, 12), st.text(max_size=4))
def test_a_damaged_label_is_refused_or_served_faithfully(start, length, inserted):
    try:
        manifest = read(PRICED[:start] + inserted + PRICED[start + length :])
    except ManifestError:
        return
    assert read_served(serve(manifest)).manifest.tools == manifest.tools
