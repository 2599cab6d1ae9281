import json
import random

import pytest
from jsonschema import Draft202012Validator

TEXT = {"type": "string"}
YAML = """\
openapi: 3.0.3
x-usual: &usual {in: query, required: false}
paths:
  /lamps:
    get:
      parameters:
        - <<: *usual
          name: on
          schema: {enum: [no, 2020-01-02, 1e3, 010, "7", ~, 12:30, TRUE]}
      responses:
        200: {description: fine}
      x-privasys: {price: {credits: 5000}}
"""


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def body(schema, media="application/json"):
    return {"requestBody": {"required": True, "content": {media: {"schema": schema}}}}


def parameter(name, place="query", schema=TEXT, **more):
    return {"name": name, "in": place, "schema": schema, **more}


@pytest.fixture
def tools_of(run, describe):
    def tools_of(paths, *options, **top):
        result = run(*describe(paths, **top), *options)
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)["tools"]

    return tools_of


def test_one_operation_in_full(run, describe):
    operation = {
        "operationId": "jobs/replace one",
        "summary": "Replace",
        "description": "Replaces a job.",
        "parameters": [{"$ref": "#/components/parameters/force"}, parameter("X-Trace", "header")],
        "x-privasys": {"price": {"credits": 5}, "auth": "owner"},
        **body({"allOf": [ref("Base"), {"required": ["n"], "properties": {"n": ref("Count")}}]}),
    }
    components = {
        "parameters": {"force": parameter("force", description="Really.")},
        "schemas": {
            "Base": {"required": ["made"], "properties": {"made": {"readOnly": True}, "t": True}},
            "Count": {"type": "integer", "nullable": True, "minimum": 0, "exclusiveMinimum": True},
        },
    }
    paths = {"/jobs/{job.id}": {"parameters": [parameter("job.id", "path")], "put": operation}}
    servers = [{"url": "https://{host}/{v}/", "variables": {"v": {"default": "v1"}}}]
    result = run(*describe(paths, components=components, servers=servers))
    properties = {
        "job_id": TEXT,
        "force": TEXT | {"description": "Really."},
        "t": True,
        "n": {"type": ["integer", "null"], "exclusiveMinimum": 0},
    }
    tool = {
        "name": "jobs_replace_one",
        "title": "Replace",
        "description": "Replaces a job.",
        "method": "PUT",
        "endpoint": "/v1/jobs/{job_id}",
        "inputSchema": {"type": "object", "properties": properties, "required": ["job_id", "n"]},
        "x-privasys": operation["x-privasys"] | {"in": {"job_id": "path", "force": "query"}},
    }
    assert json.loads(result.stdout) == {"x-privasys": {"undeclared": "deny"}, "tools": [tool]}
    assert "--base-path /" in result.stderr


def test_schemas_accept_what_they_did_in_the_description(tools_of):
    """Random graphs of references, with cycles, against values that follow them."""
    for seed in range(25):
        rng = random.Random(seed)
        schemas = {
            f"S{n}": {
                "type": "object",
                "properties": {key: ref(f"S{rng.randrange(6)}") for key in rng.sample("abc", 2)}
                | {"$ref": {"const": n, "default": ref("data")}},
            }
            for n in range(6)
        }
        top = {"components": {"schemas": schemas}}
        [tool] = tools_of({"/a": {"post": body(ref("S0"))}}, **top)
        ours, theirs = map(Draft202012Validator, (tool["inputSchema"], ref("S0") | top))
        for _ in range(30):
            value = {"$ref": rng.randrange(6)}
            for _ in range(rng.randrange(5)):
                value = {rng.choice("abc"): value}
            assert ours.is_valid(value) == theirs.is_valid(value), (seed, value)


def test_long_chains_and_shared_schemas_stay_small(tools_of):
    twice = {f"S{n}": {"items": [ref(f"S{n + 1}")] * 2} for n in range(200)}
    once = {f"S{n}": {"items": ref(f"S{n + 1}")} for n in range(200, 2000)}
    schemas = twice | once | {"S2000": {"allOf": [ref("S2000")] * 9}}
    paths = {"/a": {"post": body(ref("S0")), "put": body(ref("S2000"))}}
    assert len(json.dumps(tools_of(paths, components={"schemas": schemas}))) < 60_000


@pytest.mark.parametrize(
    ("operation", "places"),
    [
        (body({"type": "array"}), {"body": "whole_body"}),
        (body({"oneOf": [TEXT, {"type": "object"}]}), {"body": "whole_body"}),
        (body({"properties": {"id": TEXT}}), {"body": "whole_body"}),
        (body({"type": "object"}, "application/vnd.api+json; v=1"), {}),
        (body({"properties": {"a": TEXT}}, "application/x-www-form-urlencoded"), {"a": "form"}),
        (
            body({"properties": {"a": TEXT, "f": {"format": "binary"}}}, "multipart/form-data"),
            {"a": "form", "f": "file"},
        ),
        (
            {"parameters": [parameter("f", schema={"properties": {"a": {}}}, style="deepObject")]},
            {"f[a]": "query"},
        ),
    ],
)
def test_where_arguments_go(tools_of, operation, places):
    [tool] = tools_of({"/a/{id}": {"post": operation}})
    assert tool["x-privasys"]["in"] == {"id": "path"} | places
    assert tool["inputSchema"]["properties"].keys() == {"id", *places}


def test_a_list_that_is_joined_is_asked_for_as_text(tools_of):
    joined = parameter("ids", schema={"type": "array"}, explode=False)
    [tool] = tools_of({"/a": {"get": {"parameters": [joined]}}})
    wanted = {"type": "string", "description": 'A list, joined by ",".'}
    assert tool["inputSchema"]["properties"] == {"ids": wanted}


def test_names_are_made_and_kept_apart(tools_of):
    long = {"operationId": "x" * 70}
    paths = {"/": {"get": {}, "head": {}}, "/f/{proxy+}": {"get": {}, "put": long, "post": long}}
    tools = tools_of(paths)
    assert [tool["name"] for tool in tools] == ["get", "get_f_proxy", "x" * 64, "x" * 58 + "_2"]
    assert tools[1]["endpoint"] == "/f/{proxy...}"


def test_what_cannot_be_sold_as_described_is_said(run, describe):
    paths = {
        "/a/{id}": {"put": body(TEXT, "image/png"), "get": {"x-privasis": {}}},
        "/a/{id}:run": {"post": {}},
        "/b": {"get": {"parameters": [parameter("X-Key", "header", required=True)]}},
        "/admin": {"post": {}},
    }
    result = run(*describe(paths), "--only", "/a/*", "--only", "/b/")
    assert len(json.loads(result.stdout)["tools"]) == 3 and "admin" not in result.output
    for note in (
        'PUT /a/{id}: its body is "image/png"',
        "did you mean `x-privasys`",
        "POST /a/{id}:run is left out",
        "POST /a/{id}:run was not imported, but another route lets it in",
        'it needs the header "X-Key"',
    ):
        assert note in result.stderr


@pytest.mark.parametrize("saved", [{}, {"encoding": "utf-8-sig", "newline": "\r\n"}])
def test_yaml_is_read_as_version_1_2(run, tmp_path, saved):
    (path := tmp_path / "api").write_text(YAML, **saved)
    [tool] = json.loads(run("import", "--openapi", path).stdout)["tools"]
    values = ["no", "2020-01-02", 1000, 10, "7", None, "12:30", True]
    assert tool["inputSchema"]["properties"] == {"on": {"enum": values}}
    assert tool["x-privasys"]["price"] == {"credits": 5000}


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "no OpenAPI description"),
        ("swagger: '2.0'", "convert it"),
        ('{"openapi": "3.1.0",]', "1:21: not JSON"),
        ("openapi: 3.1.0\n\tpaths:", "line 2: not YAML"),
        ("openapi: 3.1.0\npaths: {}", "nothing to sell"),
        (YAML + "      x-privasys: {}", 'line 13: the key "x-privasys" appears twice'),
        (YAML + "---\n" + YAML, "2 YAML documents"),
        (YAML.replace("5000", "five"), "would not load"),
        (YAML.replace("{enum:", "{$ref: other.yaml, enum:"), "GET /lamps: the reference"),
        (YAML.replace("{enum:", "{$ref: '#/a', enum:"), "leads nowhere"),
        (YAML.replace("{enum:", "{$ref: '#/a', enum:") + "a: {$ref: '#/a'}", "only to references"),
        (YAML.replace("12:30", "x" * 800_000), "--only"),
        (
            YAML.replace("in: query", "in: Query"),
            'must be one of path, query, header, cookie, not "Q',
        ),
        (YAML.replace("name: on", "name:"), "must be a name"),
        (
            YAML.replace("/lamps", "/lamps/{id}.json"),
            "nothing to sell: GET /lamps/{id}.json is left",
        ),
        ("a: &a [*a]", "the alias"),
        (ALIASES, "aliases stand for more"),
        ("[" * 200, "nested more than"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_description_is_refused_with_the_cause(run, tmp_path, text, complaint):
    (path := tmp_path / "api.yaml").write_text(text)
    result = run("import", "--openapi", path)
    assert (result.exit_code, result.stdout) == (1, "") and complaint in result.stderr


def test_any_value_anywhere_gives_a_manifest_or_an_error(run, describe):
    rng = random.Random(1)
    schema = {"allOf": [ref("A")], "required": ["a"], "properties": {"a": {"items": ref("A")}}}
    operations = {"post": body(schema), "put": body(schema, "multipart/form-data")}
    operations["get"] = {"parameters": [parameter("q", schema=schema)], "x-privasys": {"in": {}}}
    whole = {
        "paths": {"/a/{b}": operations},
        "components": {"schemas": {"A": schema}},
        "servers": [{"url": "/{v}", "variables": {"v": {"default": "1"}}}],
    }
    outcomes = set()
    for _ in range(400):
        value = description = json.loads(json.dumps(whole))
        while isinstance(value, dict | list) and value:
            parent, key = value, rng.choice(list(value) if isinstance(value, dict) else [0])
            value = parent[key] if rng.random() < 0.85 else None
        parent[key] = rng.choice([None, True, 1, "x", [], [[]], {}, {"$ref": []}, {"$ref": "#/"}])
        outcomes.add(run(*describe(**description)).exit_code)
    assert outcomes == {0, 1}


@pytest.mark.parametrize("verb", ["lint", "label"])
@pytest.mark.parametrize("text", [YAML, '{"openapi": "3.1.0", "paths": {}}'], ids=["YAML", "JSON"])
def test_a_description_is_not_taken_for_a_manifest(run, tmp_path, verb, text):
    (path := tmp_path / "api").write_text(text)
    result = run(verb, path)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "tollhouse manifest import --openapi" in result.stderr
