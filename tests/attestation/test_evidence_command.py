"""`tollhouse evidence`, on real hardware's samples and on our own."""

import json
import re

import pytest
from click.testing import CliRunner

from tests.support import hardware
from tests.support.shared import shared_data
from tollhouse.attestation import certificates, layouts
from tollhouse.attestation.simulator import Simulator
from tollhouse.cli import main

JULY_2025, MARCH_2026, JANUARY_2027 = "1751328000", "1772323200", "1798873412"
B0, NINE0 = ["tdx/collateral_B0C06F.json"], ["tdx/collateral_90C06F.json"]
MILAN = "snp/ask_ark_milan.pem"


def run(*arguments):
    return CliRunner().invoke(main, ["evidence", *map(str, arguments)], catch_exceptions=False)


def failed(result):
    return [c["name"] for c in json.loads(result.stdout)["checks"] if c["outcome"] == "failed"]


def published(folder, name):
    section = (folder / "SOURCES.md").read_text().split(f"\n{name}\n")[1]
    return dict(re.findall(r"  (\w+) +(\w+)\n", re.match(r"(  .*\n)+", section)[0]))


@pytest.mark.parametrize(
    ("name", "collateral", "at", "failures"),
    [
        ("tdx/v4_ok.quote", B0, JULY_2025, []),
        ("tdx/v4_ok.quote", [*NINE0, *B0, "tdx/intel_sgx_root_ca.pem"], "2025-07-01", []),
        ("tdx/v5_ok.quote", NINE0, MARCH_2026, []),
        ("tdx/v5_outdated.quote", NINE0, MARCH_2026, ["TCB"]),
        ("tdx/v4_ok.quote", B0, JANUARY_2027, ["revocation"]),
        ("snp/milan_ok.report.hex", ["snp/milan_ok.vcek.der", MILAN], JULY_2025, []),
        (
            "snp/milan_debug.report.bin",
            ["snp/milan_debug.vcek.der", MILAN],
            JULY_2025,
            ["debug off"],
        ),
        (
            "snp/milan_ok.report.hex",
            ["snp/milan_debug.vcek.der", MILAN],
            JULY_2025,
            ["evidence signature"],
        ),
        (
            "snp/milan_ok.report.hex",
            ["snp/milan_ok.vcek.der", "snp/ask_ark_genoa.pem"],
            JULY_2025,
            ["evidence signature"],
        ),
        (
            "snp/milan_ok.report.hex",
            ["snp/milan_ok.vcek.der", MILAN],
            "2031-01-01",
            ["evidence signature"],
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Parsed a serial number")
def test_real_samples(name, collateral, at, failures):
    folder = shared_data("attestation")
    files = [folder / each for each in collateral]
    result = run(folder / name, "--collateral", *files, "--at", at, "--json")
    assert failed(result) == failures
    assert result.exit_code == bool(failures)
    seen, expected = json.loads(result.stdout), published(folder, name)
    assert not seen["simulated"]
    assert seen["report_data"] == expected.pop("report_data")
    assert seen["machine"] == expected.pop("platform_id" if "tdx" in name else "chip_id")
    if tcb := expected.pop("tcb", None):
        assert bytes(seen["tcb_versions"].values()).hex() == tcb[:4] + tcb[-4:]
    assert expected
    for register, value in expected.items():
        assert seen["measurements"][register.replace("r_td", "rtd").replace("t_mr", "tmr")] == value


def test_pinned_roots_are_the_vendors():
    folder = shared_data("attestation")
    assert published(folder, "roots (SHA-256 of the DER certificate)") == {
        "intel": next(iter(layouts.INTEL_ROOTS)),
        **{product.lower(): digest for digest, product in layouts.AMD_ROOTS.items()},
    }


def test_report_data_is_found_in_both_quote_versions():
    folder = shared_data("attestation")
    for name in ("tdx/v4_ok.quote", "tdx/v5_ok.quote", "snp/milan_debug.report.bin"):
        found = layouts.report_data_of((folder / name).read_bytes())
        assert found.hex() == published(folder, name)["report_data"]


@pytest.fixture
def saved(tmp_path):
    simulator = Simulator()
    (tmp_path / "quote").write_bytes(simulator.quote(bytes(64)))
    (tmp_path / "collateral").write_bytes(b"\xef\xbb\xbf" + simulator.collateral())
    return tmp_path / "quote", "--collateral", tmp_path / "collateral"


def test_simulated_evidence_needs_the_flag(saved):
    assert failed(run(*saved, "--json")) == ["evidence signature"]
    allowed = run(*saved, "--allow-simulated")
    assert allowed.exit_code == 0
    assert "SIMULATED" in allowed.stdout


def test_hex_as_people_save_it(saved):
    lines = re.findall(".{1,60}", saved[0].read_bytes().hex().upper())
    saved[0].write_text("\r\n".join(lines) + "\r\n", encoding="utf-8-sig")
    assert run(*saved, "--allow-simulated").exit_code == 0


def test_a_policy_is_applied_in_full(tmp_path, monkeypatch):
    amd = hardware.Amd(monkeypatch=monkeypatch)
    (tmp_path / "report").write_bytes(amd.report(bytes(64)))
    (tmp_path / "chain").write_bytes(certificates.pem(amd.vcek, amd.ask, amd.ark))
    (tmp_path / "crl").write_bytes(amd.crl())
    (tmp_path / "policy").write_text("version = 1")
    given = (tmp_path / "report", "--json", "--collateral", tmp_path / "chain")
    assert failed(run(*given)) == []
    assert failed(run(*given, "--policy", tmp_path / "policy")) == ["revocation", "measurements"]
    with_crl = run(*given, tmp_path / "crl", "--policy", tmp_path / "policy")
    assert failed(with_crl) == ["measurements"]


def test_bad_input_is_named(saved):
    quote, flag, collateral = saved
    for arguments, words in (
        ((collateral, flag, collateral), f"{collateral}: not a TDX quote"),
        ((quote, flag, quote.parent / "absent"), "absent: No such file"),
        ((quote, collateral), "after --collateral"),
        ((quote,), "no collateral"),
        ((*saved, "--at", "noon"), "give Unix seconds"),
        ((*saved, "--at", "9" * 30), "give Unix seconds"),
        ((*saved, "--at", "1900-01-01"), "give Unix seconds"),
    ):
        result = run(*arguments)
        assert result.exit_code != 0
        assert words in result.stderr
