"""What an operator's config puts in the image, and what is refused before anything is built."""

import os
import shutil
import subprocess
import sys
import tomllib
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from deploy.image.__main__ import main
from deploy.image.contents import contents_for
from deploy.image.disk import PYTHON, pins_for_image
from deploy.image.errors import BuildError
from tests.support.shared import unavailable
from tollhouse.attestation import certificates
from tollhouse.proxy.config.file import read_config

AUTH = '[auth]\nissuer = "https://id.example"\n'
APP = f'[[apps]]\nname = "a"\nport = 80\nimage = "registry.example/a@sha256:{"0" * 64}"\n'
CONFIG = "/etc/tollhouse/tollhouse.toml"


def contents(folder, text, **options):
    folder.mkdir(exist_ok=True)
    (folder / "tollhouse.toml").write_bytes(text.encode())
    return contents_for(folder / "tollhouse.toml", **options)


def as_the_guest_reads(made, folder):
    (folder / "guest.toml").write_bytes(made.files[CONFIG])
    return read_config(folder / "guest.toml")


def test_an_app_may_do_without_an_init(tmp_path):
    made = contents(tmp_path, f"{AUTH}{APP}init = false")
    assert as_the_guest_reads(made, tmp_path).apps[0].init is False


def test_the_least_config_gets_what_a_vm_needs(tmp_path):
    made = contents(tmp_path, AUTH)
    config = as_the_guest_reads(made, tmp_path)
    assert (config.listen, config.state_dir) == ("0.0.0.0:443", "/var/lib/tollhouse")
    assert (config.fees.prepaid, config.log.requests) == (True, False)
    assert "workers" not in tomllib.loads(made.files[CONFIG].decode())  # the guest's own CPUs


def test_what_the_config_states_is_kept(tmp_path):
    text = f'listen = "0.0.0.0:8443"\nfees.prepaid = false\nlog.requests = true\n{AUTH}{APP}'
    config = as_the_guest_reads(contents(tmp_path, text), tmp_path)
    assert (config.address[1], config.fees.prepaid, config.log.requests) == (8443, False, True)
    assert config.apps == read_config(tmp_path / "tollhouse.toml").apps


def test_comments_and_the_way_a_file_was_saved_change_nothing(tmp_path):
    saved = "\ufeff" + f"# the password is hunter2\n{AUTH}\n\n{APP}".replace("\n", "  \r\n")
    assert contents(tmp_path, saved) == contents(tmp_path, AUTH + APP)


@pytest.mark.parametrize(
    ("lines", "sealed"),
    [
        ('tee = "azure"', True),
        ('tee = "simulated"\nattestation.simulated_vtpm = true', True),
        ('tee = "simulated"', False),
        ('tee = "tdx"', False),
        ('tee = "sev-snp"', False),
        ("", False),
    ],
)
def test_the_key_is_sealed_only_to_a_tpm_that_callers_check(tmp_path, lines, sealed):
    made = contents(tmp_path, f"{lines}\n{AUTH}")
    assert made.sealed is sealed
    assert (b"STATE_KEY=sealed" in made.files["/etc/tollhouse/image.env"]) is sealed


def test_named_files_are_copied_and_the_builders_paths_do_not_show(tmp_path):
    def built_in(folder):
        folder.mkdir()
        (folder / "shop.wasm").write_bytes(b"component")
        (folder / "vcek.der").write_bytes(b"certificate")
        app = f'[[apps]]\nname = "shop"\nwasm = "{folder}/shop.wasm"\n'
        return contents(folder, f'attestation.collateral = ["vcek.der"]\n{AUTH}{app}')

    made = built_in(tmp_path / "one")
    config = as_the_guest_reads(made, tmp_path)
    assert made.files[config.apps[0].wasm] == b"component"
    assert made.files[config.attestation.collateral[0]] == b"certificate"
    assert made == built_in(tmp_path / "two")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f'tls = {{ca_cert = "c", ca_key = "hunter2"}}\n{AUTH}', "`tls.ca_key` is a secret"),
        (
            f'{AUTH}{APP}registry_auth = {{username = "u", password = "hunter2"}}',
            "`registry_auth` may be a secret",
        ),
        (f'attestation.collateral = ["https://u:hunter2@pccs.example"]\n{AUTH}', "a password"),
        (f'{AUTH}wallet_provider = "https://u:hunter2@wallet.example"', "a password"),
        (f'state_dir = "state"\n{AUTH}', "`state_dir` must be left out"),
        (f'listen = "127.0.0.1:443"\n{AUTH}', "`listen` must be left out"),
        (f'listen = "0.0.0.0:0"\n{AUTH}', "`listen` must be left out"),
        (f'attestation.tpm = "swtpm:port=1"\n{AUTH}', "`attestation.tpm` must be left out"),
        (f"containers.firewall = false\n{AUTH}", "`containers.firewall = false`"),
        (f'{AUTH}{APP}layout = "l"\nupstream = "http://127.0.0.1:1"', "`layout` and `upstream`"),
        (f'{AUTH}[[apps]]\nname = "a"\nwasm = "absent.wasm"', "absent.wasm: No such file"),
        (f"lisen = 1\n{AUTH}", "unknown field `lisen`"),
        ("", "missing required field `auth`"),
    ],
)
def test_a_config_that_cannot_be_in_an_image_is_refused_at_once(tmp_path, text, cause):
    (tmp_path / "tollhouse.toml").write_text(text)
    result = CliRunner().invoke(main, [f"{tmp_path}/tollhouse.toml", "--output", f"{tmp_path}/out"])
    assert result.exit_code == 1
    assert cause in result.stderr
    assert "hunter2" not in result.output
    assert not (tmp_path / "out").exists()


def test_the_images_python_picks_the_wheels_and_not_the_builders():
    lock = (
        f"a==1 ; python_full_version != '{PYTHON}.*' \\\n    --hash=sha256:01\n    # via b\n"
        f"a==2 ; python_full_version == '{PYTHON}.*' \\\n    --hash=sha256:02\n"
        "b==3 \\\n    --hash=sha256:03 \\\n    --hash=sha256:04\n"
    )
    assert [line.split() for line in pins_for_image(lock).splitlines()] == [
        ["a==2", "--hash=sha256:02"],
        ["b==3", "--hash=sha256:03", "--hash=sha256:04"],
    ]


def test_only_certificates_are_taken_from_a_file_of_cas(tmp_path):
    key, now = certificates.new_key(), datetime.now(UTC)
    root = certificates.pem(certificates.new_root("ca", key, (now, now + timedelta(days=1))))
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (path := tmp_path / "ca.pem").write_bytes(private + root.replace(b"\n", b"\r\n"))
    files = contents(tmp_path, AUTH, trust=path).files
    assert [content for content in files.values() if b"BEGIN" in content] == [root]
    path.write_bytes(private)
    with pytest.raises(BuildError, match="expected CA certificates"):
        contents(tmp_path, AUTH, trust=path)


def test_no_route_draws_an_apps_traffic_out_of_the_vm(tmp_path):
    if os.geteuid() or not (shutil.which("iptables-restore") and shutil.which("ip")):
        unavailable("this takes root, iptables and ip")
    made = contents(tmp_path, f'containers.subnet = "10.9.0.0/24"\n{AUTH}')
    send = """if True:
        import socket
        for address in ("10.9.1.2", "10.9.0.2"):
            try:
                print(socket.socket(type=socket.SOCK_DGRAM).sendto(b"a request", (address, 80)))
            except OSError as error:
                print(error.strerror)
    """
    script = """
        ip link add eth0 type veth peer name host && ip link set eth0 up && ip link set host up
        ip address add 10.9.1.1/16 dev eth0 && iptables-restore && "$@"
    """
    command = ["unshare", "--net", "sh", "-c", script, "sh", sys.executable, "-c", send]
    printed = subprocess.check_output(command, input=made.files["/etc/tollhouse/subnet.rules"])
    assert printed.decode().splitlines() == ["9", "Operation not permitted"]
