"""What a load may say, from the config file and from the API."""

from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tollhouse.proxy.config.loads import Load, LoadError, Probe, load_from_config, load_from_request

APP = {"name": "browser", "image": "registry.example/browser@sha256:" + "a" * 64, "port": 8000}


def checked(**fields):
    load = load_from_request(APP | fields)
    load.check()
    return load


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"name": "../other"}, "`name`"),
        ({"name": "a\n"}, "`name`"),
        ({"image": "registry.example/browser:latest"}, "must end with its digest"),
        ({"image": None}, "`image` is required"),
        ({"port": 65536}, "`port`"),
        ({"port": "8000"}, "`port`"),
        ({"port": True}, "`port`"),
        ({"hostname": "Tools.example"}, "`hostname`"),
        ({"hostname": "*.example"}, "`hostname`"),
        ({"hostname": "127.0.0.1"}, "`hostname`"),
        ({"hostname": "tools.example:443"}, "`hostname`"),
        ({"hostname": "tools.example\n"}, "`hostname`"),
        ({"app_id": "browser"}, "`app_id`"),
        ({"egress": 0}, "`egress`"),
        ({"egress": "false"}, "`egress`"),
        ({"config_api": {"path": "configure"}}, "config_api"),
        ({"health_check": {"http": "http://other.example/"}}, "own container"),
        ({"health_check": {"http": "http://localhost@other.example/"}}, "own container"),
        ({"health_check": {"http": "http://localhost/a b"}}, "own container"),
        ({"health_check": {"tcp": "other.example:22"}}, "own container"),
        ({"health_check": {"tcp": "localhost:99999"}}, "own container"),
        ({"health_check": {"tcp": "localhost:1", "http": "http://localhost"}}, "not both"),
        ({"volumes": ["../other:/data"]}, "own directory"),
        ({"volumes": ["data:/data:rshared"]}, "must look like"),
        ({"volumes": ["data"]}, "must look like"),
        ({"resources": {"memory_mb": -1}}, "`resources.memory_mb`"),
        ({"upstream": "http://127.0.0.1:1"}, "only in the config file"),
        ({"layout": "/etc"}, "only in the config file"),
        ({"env": ["KEY=sesame"]}, "`env` must map"),
        ({"env": {f"A{n}": "" for n in range(257)}}, "up to 256 names"),
        ({"env": {"WORKERS": 4}}, '"WORKERS" must be a string'),
        ({"env": {"KEY=sesame": None}}, '"KEY" must be a string'),
        ({"env": {"KEY": "sesame\0"}}, '"KEY" cannot hold a NUL'),
        ({"env": {"KEY": "sesame" * 11_000}}, '"KEY" is longer than 65536 bytes'),
        ({"env": {"KEY": {"sesame": 1}}}, '"KEY" must be a string'),
        ({"env": {"KEY": {"file": "key.txt"}}}, "only in the config file"),
        ({"allowed_callers": [{"app_id": "x"}]}, "mutual RA-TLS"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(fields, complaint):
    with pytest.raises(LoadError, match=complaint) as refusal:
        checked(**fields)
    assert "sesame" not in str(refusal.value)


def test_a_request_may_have_unknown_fields_and_the_zero_values_of_go():
    load = checked(
        env={"A": "b"},
        wait_ready=True,
        hostname="",
        owners=None,
        allowed_callers=[],
        resources={"vcpus": 0, "memory_mb": 64, "gpus": 1},
        health_check={"http": "http://localhost:81/up?x=1", "tcp": "", "retries": 0},
    )
    assert (load.hostname, load.owners, load.egress) == (None, (), True)
    assert (load.resources.vcpus, load.resources.memory_mb) == (None, 64)
    assert (load.probe(), load.health_check.retries) == (Probe(81, "/up?x=1"), 3)


def test_egress_false_is_not_taken_for_unset():
    assert checked(egress=False).egress is False


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"egres": False}, "unknown field `egres`"),
        ({"resources": {"memory": 1}}, "unknown field `memory`"),
        ({"layout": "image"}, "go together"),
        ({"layout": "image", "upstream": "127.0.0.1:9001"}, "`upstream` must look like"),
    ],
)
def test_a_bad_config_entry_names_the_app_and_the_field(fields, complaint):
    with pytest.raises(LoadError, match=f'app "browser": .*{complaint}'):
        load_from_config(APP | fields, Path("/etc/tollhouse"))


def test_a_layout_is_relative_to_the_config_file():
    entry = APP | {"layout": "image", "upstream": "http://127.0.0.1:9001"}
    assert load_from_config(entry, Path("/etc/tollhouse")).layout == "/etc/tollhouse/image"


def test_a_password_is_not_in_a_printed_load():
    assert "sesame" not in repr(checked(registry_auth={"username": "u", "password": "sesame"}))
    assert "sesame" not in repr(checked(env={"KEY": "sesame"}))


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["http", "tcp", "path", "vcpus"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.dictionaries(st.sampled_from(Load.__struct_fields__), ANY_JSON, max_size=2))
def test_any_request_is_refused_cleanly_or_survives_being_stored(fields):
    try:
        load = load_from_request(APP | fields)
        load.check()
    except LoadError:
        return
    assert msgspec.json.decode(msgspec.json.encode(load), type=Load) == load
