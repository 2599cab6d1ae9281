"""The config file, and the one clear message that a failed start gives."""

import socket
from pathlib import Path

import pytest

from tests.support.azure import NO_AZURE
from tests.support.manager import tool
from tollhouse.attestation.sealed.channel import MAX_ENVELOPE_BYTES
from tollhouse.proxy.config.file import ConfigError, read_config

AUTH = '[auth]\nissuer = "https://id.example"\n'
APP = f'[[apps]]\nname = "a"\nhostname = "a.test"\nport = 1\nimage = "r/a@sha256:{"0" * 64}"\n'


def read(tmp_path, text):
    path = tmp_path / "tollhouse.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_config(path)


def test_defaults_and_relative_paths(tmp_path):
    config = read(tmp_path, AUTH + APP)
    assert (config.tee, config.development, config.address) == ("auto", False, ("127.0.0.1", 8443))
    assert Path(config.state_dir) == tmp_path / "state"


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    saved = "\ufeff" + (AUTH + APP).replace("\n", " \r\n").replace(" = ", "\t=")
    assert read(tmp_path, saved) == read(tmp_path, AUTH + APP)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "auth"),
        ("lisen = 1\n" + AUTH, "lisen"),
        ('listen = "8443"\n' + AUTH, "`listen`"),
        ('tee = "sgx"\n' + AUTH, "`tee`"),
        ("workers = 0\n" + AUTH, "`workers`"),
        (AUTH + '[fees]\ncapacity = "9"', "`fees.capacity`"),
        (AUTH + "[limits]\nhead_seconds = nan", "`limits.head_seconds`"),
        (AUTH + '[tls]\nca_cert = "ca.crt"', "`ca_key`"),
        (AUTH + '[tls]\nnames = ["bücher.example"]', "`tls.names[0]`"),
        (AUTH + '[cors]\norigins = ["https://a.example/"]', "`cors.origins`"),
        (AUTH + '[cors]\norigins = ["https://["]', "`cors.origins`"),
        (AUTH.replace("https", "http"), "`auth.issuer` must use https"),
        (AUTH.replace("https://", ""), "`auth.issuer` must be a URL"),
        (AUTH + APP + "prot = 1", "prot"),
        (AUTH + APP + APP, 'two apps have the `name` "a"'),
        (AUTH + APP.replace("[[apps]]", "[apps]"), "[[apps]]"),
        (AUTH + "issuer = 1\n", "line 3"),
        (AUTH.encode("utf-16"), "UTF-8"),
        (AUTH + "[attestation]\nsimulated_vtpm = true", 'needs tee = "simulated"'),
        ("a = " + "[" * 100_000, "nested"),
    ],
    ids=range(20),
)
def test_a_bad_config_names_the_file_and_the_field(tmp_path, text, named):
    with pytest.raises(ConfigError) as raised:
        read(tmp_path, text)
    assert str(raised.value).startswith(f"{tmp_path}/tollhouse.toml: ")
    assert named in str(raised.value)


def failure(manager):
    manager.spawn()
    assert manager.process.wait(60) == 1
    [message] = [line for line in manager.log_path.read_text().splitlines() if line[0] != "{"]
    assert message.startswith(f"Error: {manager.config_path}: ")
    return message


@pytest.mark.parametrize("workers", [1, 2])
def test_a_bad_price_stops_the_start(deploy, workers):
    manifest = {"tools": [tool("browse", "5000")]}
    message = failure(deploy(start=False, manifest=manifest, workers=workers))
    assert "browser" in message and '"browse"' in message and "price.credits" in message


def test_nothing_falls_back_to_simulation(deploy, tmp_path):
    manager = deploy(
        start=False, tee="auto", attestation={"report_dir": str(tmp_path / "none"), **NO_AZURE}
    )
    assert "simulated" in failure(manager)


def test_a_port_or_a_state_directory_in_use(deploy):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "`listen`" in failure(deploy(start=False, listen=listen))
    state_dir = str(deploy().state_dir)
    assert "another manager" in failure(deploy(start=False, state_dir=state_dir))


def test_what_each_worker_has_suits_sixty_four_of_them(tmp_path):
    def limits(text):
        (tmp_path / "t.toml").write_text(f'{text}\n[auth]\nissuer = "https://id.example"')
        return read_config(tmp_path / "t.toml").limits

    four, many = limits("workers = 4"), limits("workers = 64")
    assert four == limits("workers = 1")
    assert (many.wasm_concurrency, many.connections * 64) == (1, four.connections * 4)
    assert 3 * MAX_ENVELOPE_BYTES < many.buffered_bytes < four.buffered_bytes / 4
    assert limits("workers = 64\nlimits.connections = 9000").connections == 9000
