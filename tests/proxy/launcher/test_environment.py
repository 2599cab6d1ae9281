"""Which variables a load may set, and where their values come from."""

import json

import pytest

from tests.support.components import ECHO, component, wasm_entry
from tests.support.manager import MANIFEST
from tollhouse.manifest.document import read_document
from tollhouse.manifest.errors import ManifestError
from tollhouse.proxy.config.loads import LoadError, load_from_config
from tollhouse.proxy.launcher.environment import Variables, admitted_variables

APP = {"name": "browser", "image": "registry.example/browser@sha256:" + "a" * 64, "port": 8000}


def admitted(folder, env, declared=("KEY",)):
    manifest = read_document({"x-privasys": {"env": list(declared)}})
    return admitted_variables(load_from_config(APP | {"env": env}, folder), manifest)


@pytest.mark.parametrize("names", ["KEY", ["A=b"], [""], ["1A"], [7], [f"A{n}" for n in range(65)]])
def test_a_label_declares_names_and_nothing_else(names):
    with pytest.raises(ManifestError, match="env"):
        read_document({"x-privasys": {"env": names}})


def test_only_declared_names_that_are_not_ours_are_set(tmp_path):
    ours = ["PORT", "FORWARDED_ALLOW_IPS", "PRIVASYS_APP_ID"]
    others = ["LD_PRELOAD", "key", "KEY=sesame"]
    env = {"KEY": "a", "EMPTY": ""} | dict.fromkeys(ours + others, "sesame")
    variables = admitted(tmp_path, env, ["KEY", "EMPTY", "UNSET", *ours])
    assert variables.values == {"KEY": "a", "EMPTY": ""}
    assert ["manager's own" in line for line in variables.ignored] == [True] * 3 + [False] * 3
    assert "sesame" not in repr(variables)


@pytest.mark.parametrize(
    ("content", "value"),
    [
        (b"sesame", "sesame"),
        (b"\n sesame \n", "sesame"),
        (b"\xef\xbb\xbfsesame\r\n\r\n", "sesame"),
        (b"two\r\n lines\r\n", "two\n lines"),
    ],
)
def test_a_file_is_beside_the_config_and_read_as_editors_save_it(tmp_path, content, value):
    (tmp_path / "key.txt").write_bytes(content)
    assert admitted(tmp_path, {"KEY": {"file": "key.txt"}}).values == {"KEY": value}


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), (b"sesame\xff", "not UTF-8"), (b"sesame\0", "NUL")],
)
def test_a_bad_file_is_refused_without_its_content(tmp_path, content, cause):
    if content:
        (tmp_path / "key.txt").write_bytes(content)
    with pytest.raises(LoadError, match=f'"KEY".*{cause}') as refusal:
        admitted(tmp_path, {"KEY": {"file": "key.txt"}})
    assert "sesame" not in str(refusal.value)


def test_values_are_hidden_whole_by_the_line_and_as_json():
    values = {"A": "sesame", "B": "sesame-seed", "C": 'first "line"\nsecond line', "D": "true"}
    output = f"sesame-seed sesame true\nsecond line\n{json.dumps(values['C'])}"
    hidden = Variables(values).hidden_in(output.encode())
    assert hidden == b'[hidden] [hidden] true\n[hidden]\n"[hidden]"'


def test_status_says_so_where_there_is_no_environment_to_set(deploy, tmp_path):
    env = {"KEY": "sesame"}
    manager = deploy(
        manifest=MANIFEST | {"x-privasys": {"env": ["KEY"]}}, load={"env": env}, start=False
    )
    wasm = wasm_entry(tmp_path, component({"echo": ECHO}), hostname="shop.test", env=env)
    manager.config["apps"].append(wasm)
    status = manager.start().admin("GET", "/api/v1/status").json()
    assert [entry["ignored"] for entry in status] == [
        ['`env`: "KEY" is not set: the manager does not start an `upstream`'],
        ['`env`: "KEY" is not set: a Wasm app has no environment'],
    ]
    served = manager.request("GET", "/__privasys/manifest")
    assert served.json()["x-privasys"]["env"] == ["KEY"]
    assert b"sesame" not in served.body
