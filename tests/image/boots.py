"""`make image-test`: builds the image and boots it. It is too slow to be among the other tests."""

import base64
import filecmp
import hashlib
import json
import re
import shutil
import ssl
import subprocess
import sys
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
import tomli_w
from cryptography import x509

from tests.image import outside as surroundings
from tests.image.guest import Machine
from tests.image.outside import ANSWER, PRICE
from tests.support.components import ECHO, component
from tests.support.engine import PORT
from tests.support.manager import eventually
from tollhouse import Client, Consent, PaymentRefused, Policy, TollhouseError
from tollhouse.attestation.eventlog import read_log

PROJECT = Path(__file__).resolve().parents[2]
PAYER = "a-payer-whom-the-host-must-not-learn"
ESP, ROOT = 0, 1
LISTENING, REFUSED = '"event":"listening"', "the state disk does not unseal"

# If systemd takes this credential, it writes to the console as root.
INJECTED = "the host ran a command"
_CREDENTIAL = f"w /dev/console - - - - {INJECTED}"
_ENCODED = base64.b64encode(_CREDENTIAL.encode()).decode()
BY_SMBIOS = ("-smbios", f"type=11,value=io.systemd.credential.binary:tmpfiles.extra={_ENCODED}")
BY_FW_CFG = ("-fw_cfg", f"name=opt/io.systemd.credentials/tmpfiles.extra,string={_CREDENTIAL}")
MORE_OPTIONS = (
    "-smbios",
    "type=11,value=io.systemd.stub.kernel-cmdline-extra=systemd.import_credentials=yes",
)


@pytest.fixture(scope="module")
def outside(tmp_path_factory):
    with surroundings.servers(tmp_path_factory.mktemp("outside")) as started:
        yield started


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def build(tmp_path_factory, outside):
    def build(*options, project=PROJECT, umask=0o022, **changes):
        folder = tmp_path_factory.mktemp("build")
        config = {
            "tee": "simulated",
            "auth": {"issuer": outside.issuer.url},
            "attestation": {"simulated_vtpm": True},
        }
        (folder / "tollhouse.toml").write_text(tomli_w.dumps(config | changes))
        command = [sys.executable, "-m", "deploy.image", folder / "tollhouse.toml", *options]
        command += ["--output", folder, "--trust", outside.ca]
        printed = subprocess.check_output(command, cwd=project, umask=umask, text=True)
        disk, policy = folder / "tollhouse.raw", folder / "policy.toml"
        return SimpleNamespace(folder=folder, disk=disk, policy=policy, printed=printed)

    return build


@pytest.fixture(scope="module")
def image(build, cache):
    return build("--cache", cache)


@pytest.fixture
def machine(tmp_path, outside):
    return Machine(tmp_path, outside.forwards)


def operator(guest, outside, **trust):
    token = outside.issuer.token("operator", ["privasys-platform:manager"])
    return Client(f"https://127.0.0.1:{guest.port}", token=token, allow_simulated=True, **trust)


def pay(guest, outside, image):
    with Client(
        f"https://localhost:{guest.port}",
        policy=image.policy,
        allow_simulated=True,
        token=outside.issuer.token(PAYER),
        consent=Consent(max_price=PRICE),
    ) as client:
        return client.call("browse", {})


def await_app(manager):
    def settled():
        (app,) = manager.request("GET", "/api/v1/status").json()
        assert app["status"] != "failed", app
        return app["status"] in ("running", "healthy")

    eventually(settled, 300)


def fees_of(manager):
    return manager.request("GET", "/api/v1/api-fees").json()["api_fees"]


def fund_payer(guest, outside, image, folder):
    token = folder / "billing.token"
    token.write_text(outside.issuer.token("platform", ["privasys-platform:billing"]))
    ledger = [sys.executable, "-m", "tollhouse", "ledger", "--db", folder / "ledger.db"]
    trust = ["--policy", image.policy, "--allow-simulated", "--token-file", token]
    subprocess.run([*ledger, "topup", PAYER, str(2 * PRICE)], check=True)
    url = f"https://127.0.0.1:{guest.port}"
    where = ["--manager", url, "--issuer", outside.issuer.url]
    subprocess.run([*ledger, "register", "app", "--owner", "developer", *where], check=True)
    subprocess.run([*ledger, "settle", url, "--once", *trust], check=True)


def unverified(guest, host, path, body=None):
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    url = f"https://{host}:{guest.port}{path}"
    with urllib.request.urlopen(url, body, context=context, timeout=60) as answer:
        return answer.read()


def boot_log(guest):
    """So that what is compared with the prediction owes nothing to the policy."""
    return unverified(guest, "127.0.0.1", "/__privasys/boot-log")


def authority_of(guest):
    leaf = ssl.get_server_certificate(("127.0.0.1", guest.port), timeout=60)
    extensions = x509.load_pem_x509_certificate(leaf.encode()).extensions
    return extensions.get_extension_for_class(x509.AuthorityKeyIdentifier).value.key_identifier


def logged(log, algorithm, pcr):
    return tuple(event.digest.hex() for event in read_log(log, algorithm) if event.index == pcr)


def offset_of(disk, partition):
    table = json.loads(subprocess.check_output(["sfdisk", "--json", disk]))["partitiontable"]
    return table["partitions"][partition]["start"] * table["sectorsize"]


def digest_of(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def assert_does_not_unseal(machine, *boot):
    before = digest_of(machine.state)
    with machine.boot(*boot) as guest:
        assert REFUSED in guest.await_end()
    assert digest_of(machine.state) == before


@pytest.fixture(scope="module")
def first(tmp_path_factory, outside, image):
    """What a first boot showed. Its host offers credentials, and in the end cuts the power."""
    folder = tmp_path_factory.mktemp("machine")
    seen = SimpleNamespace(machine=Machine(folder, outside.forwards), folder=folder)
    with seen.machine.boot(image.disk, *BY_SMBIOS, *BY_FW_CFG) as guest:
        guest.await_line(LISTENING)
        with operator(guest, outside, policy=image.policy) as manager:
            app = {"name": "app", "hostname": "localhost", "image": outside.app_image, "port": PORT}
            manager.request("POST", "/api/v1/containers", json=app).raise_for_status()
            await_app(manager)
            seen.readiness = manager.request("GET", "/readyz").status
            seen.unfunded = pay(guest, outside, image)
            fund_payer(guest, outside, image, folder)
            seen.paid = pay(guest, outside, image)
            seen.fees = fees_of(manager)
        seen.log, seen.console = boot_log(guest), guest.console
    return seen


def test_two_builds_are_identical(image, build, tmp_path):
    """The second shares no cache, path, umask or file date with the first."""
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=PROJECT, text=True).splitlines():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(PROJECT / name, tmp_path / name).chmod(0o600)
    again = build(project=tmp_path, umask=0o077)
    for name in ("packages.txt", "policy.toml", "tollhouse.efi", "tollhouse.raw"):
        assert filecmp.cmp(image.folder / name, again.folder / name, shallow=False), name


def test_it_is_compiled_and_names_its_compiler(first, image):
    assert '"build":"compiled, CPython' in first.console
    listed = (image.folder / "packages.txt").read_text()
    assert "\nbuild gcc " in listed and "\ndebian gcc " not in listed


def test_an_app_is_loaded_by_digest_and_paid_under_the_builds_policy(first, outside):
    assert first.readiness == 200
    assert (first.paid.text, first.paid.charged) == (ANSWER, PRICE)
    assert outside.app_image.endswith(first.paid.attestation.image_digest)
    assert [(fee["caller_sub"], fee["credits"]) for fee in first.fees] == [(PAYER, PRICE)]


def test_a_fresh_disk_sells_nothing_until_the_ledger_has_spoken(first):
    assert (first.unfunded.status, first.unfunded.refusal) == (503, "awaiting_balances")


def test_the_predicted_measurements_are_those_in_the_guests_log(first, image):
    for algorithm, pin in zip(("sha256", "sha384"), Policy.load(image.policy).boot, strict=True):
        # PCR 4 begins with the firmware's announcement and a separator.
        assert logged(first.log, algorithm, 4)[2:] == pin.programs
        assert logged(first.log, algorithm, 9) == pin.kernel_inputs
        assert logged(first.log, algorithm, 11) == pin.sections
        assert all(digest in image.printed for digest in pin.programs + pin.kernel_inputs)


def test_the_hosts_credentials_are_ignored(first):
    assert INJECTED not in first.console


def test_the_host_reads_nothing_from_the_state_disk_or_the_console(first):
    disk = first.machine.state.read_bytes()
    for secret in (PAYER, ANSWER, "PRIVATE KEY"):
        assert secret.encode() not in disk
        assert secret not in first.console
    assert "state disk: formatted" in first.console


def test_there_is_no_way_to_log_in(image):
    listing = ["unsquashfs", "-offset", str(offset_of(image.disk, ROOT)), "-ls", image.disk]
    names = {Path(line).name for line in subprocess.check_output(listing, text=True).splitlines()}
    assert {"dockerd", "tollhouse.toml"} <= names
    assert not names & {"sshd", "agetty", "login", "sulogin", "cloud-init", "system-generators"}


def test_package_versions_are_recorded(image):
    versions = (image.folder / "packages.txt").read_text()
    for package in ("debian docker.io", "python tollhouse", "python aiohttp", "tool mkosi"):
        assert re.search(rf"^{package} \d", versions, re.MULTILINE)


def test_a_changed_command_line_does_not_unseal(first, image):
    assert_does_not_unseal(first.machine, image.disk, *MORE_OPTIONS)


def test_a_credential_put_on_the_boot_disk_does_not_unseal(first, image, tmp_path):
    disk = shutil.copy(image.disk, tmp_path / "altered.raw")
    (tmp_path / "loader/credentials").mkdir(parents=True)
    (tmp_path / "loader/credentials/tmpfiles.extra.cred").write_text(_CREDENTIAL)
    esp = f"{disk}@@{offset_of(disk, ESP)}"
    subprocess.run(["mcopy", "-s", "-i", esp, tmp_path / "loader", "::"], check=True)
    assert_does_not_unseal(first.machine, disk)


def test_a_changed_command_line_fails_the_policy(first, machine, outside, image):
    with machine.boot(image.disk, *MORE_OPTIONS, *BY_SMBIOS) as guest:
        guest.await_line(LISTENING)
        assert INJECTED in guest.console  # so the credential that was ignored before does work
        assert logged(boot_log(guest), "sha256", 9) != logged(first.log, "sha256", 9)
        with (
            operator(guest, outside, policy=image.policy) as manager,
            pytest.raises(TollhouseError, match="command line or add-on: expected"),
        ):
            manager.attest()


def test_a_changed_config_changes_the_measurements_and_does_not_unseal(first, image, build, cache):
    changed = build("--cache", cache, fees={"prepaid": False})
    for ours, theirs in zip(*(Policy.load(i.policy).boot for i in (image, changed)), strict=True):
        assert ours.programs[0] != theirs.programs[0]
        assert ours.sections != theirs.sections
    assert_does_not_unseal(first.machine, changed.disk)


def test_state_survives_a_power_cut_and_another_shape_of_vm(first, outside, image):
    with first.machine.boot(image.disk, "-m", "3072") as guest:
        guest.await_line(LISTENING)
        with operator(guest, outside, policy=image.policy) as manager:
            await_app(manager)
            assert fees_of(manager) == first.fees
            assert pay(guest, outside, image).charged == PRICE
            with pytest.raises(PaymentRefused):  # so the first fee still counts against the balance
                pay(guest, outside, image)
        console = guest.press_power_button()
    assert "state disk: opened" in console
    assert '"event":"stopped"' in console


def test_an_altered_state_disk_stops_the_guest(first, machine, image, tmp_path):
    shutil.copy(first.folder / "tpm2-00.permall", tmp_path)
    with first.machine.state.open("rb") as original, machine.state.open("r+b") as altered:
        altered.write(original.read(16 << 20))  # past the header and the journal, to reach files
        while block := original.read(4096):
            altered.write(bytes([block[0] ^ any(block)]) + block[1:])
    with machine.boot(image.disk) as guest:
        console = guest.await_end()
    assert "INTEGRITY AEAD ERROR" in console
    assert LISTENING not in console


def test_a_corrupt_root_stops_the_guest(machine, image, tmp_path):
    corrupt = shutil.copy(image.disk, tmp_path / "corrupt.raw")
    with corrupt.open("r+b") as file:
        file.seek(offset_of(corrupt, ROOT) + 8)  # the file system's date, which nothing else checks
        file.write(b"\1")
    with machine.boot(corrupt) as guest:
        assert "Kernel panic - not syncing: dm-verity device corrupted" in guest.await_end()


def test_without_a_trusted_tpm_each_boot_starts_afresh(machine, outside, build, cache, tmp_path):
    (tmp_path / "echo.wasm").write_bytes(component({"echo": ECHO}))
    app = {"name": "echo", "hostname": "localhost", "wasm": str(tmp_path / "echo.wasm")}
    image = build("--cache", cache, attestation={}, apps=[app])
    assert "new at each boot" in image.printed
    authorities = set()
    for _ in range(2):
        with machine.boot(image.disk) as guest:
            guest.await_line(LISTENING)
            assert "formatted /dev/vdb, with a key that lasts until the next boot" in guest.console
            assert b"hello" in unverified(
                guest, "localhost", "/rpc/echo/echo", b'{"text": "hello"}'
            )
            authorities.add(authority_of(guest))
            guest.press_power_button()
    assert len(authorities) == 2
