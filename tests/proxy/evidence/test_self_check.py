"""A manager that nobody could verify says why, and is not ready."""

import asyncio
import errno

import pytest

from tests.support import hardware
from tests.support.azure import azure_vm, software_tpm
from tests.support.hardware import Tsm
from tests.support.manager import eventually
from tollhouse.attestation.collateral import CollateralSource
from tollhouse.attestation.self_check import judge
from tollhouse.attestation.simulator import SEPT_VE_DISABLE, Simulator
from tollhouse.attestation.tsm import TsmProvider
from tollhouse.proxy.core.tasks import cancel
from tollhouse.proxy.evidence import self_check
from tollhouse.proxy.evidence.quotes import Quotes


@pytest.fixture
async def checking(monkeypatch, tmp_path):
    """Judges in this process, which alone takes the tests' roots for the vendors'."""
    monkeypatch.setattr(self_check, "_judge", judge)
    monkeypatch.setattr(self_check, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(self_check, "log", lambda event, **said: start.said.append(said))
    tasks = []

    def start(kernel, collateral):
        source = None
        if collateral:
            (tmp_path / "collateral").write_bytes(collateral)
            source = CollateralSource([tmp_path / "collateral"])
        provider = TsmProvider(kernel, source, sleep=lambda _: None)
        check = self_check.SelfCheck(Quotes(provider), None, needed=True)
        tasks.append(asyncio.create_task(check.keep_checking()))
        return check

    start.said = []
    yield start
    await cancel(tasks)


def tdx(monkeypatch, faults=(), **options):
    machine = hardware.pin_as_intel(monkeypatch, Simulator(**options))
    return Tsm("tdx_guest", lambda data, _: machine.quote(data), faults=list(faults)), machine


async def test_a_vlek_works(checking, monkeypatch):
    amd = hardware.Amd(monkeypatch=monkeypatch, signer="VLEK")
    kernel = Tsm("sev_guest", lambda data, _: amd.report(data), amd.certificate_table())
    assert await checking(kernel, amd.collateral(with_vcek=False)).fault() == ""
    assert checking.said == [{"warnings": ()}]


async def test_no_quote_service_is_named_until_it_is_back(checking, monkeypatch):
    kernel, machine = tdx(monkeypatch, faults=[errno.ETIMEDOUT] * 1000)
    check = checking(kernel, machine.collateral())
    assert await check.fault() == "no quote: the tdx driver gave no evidence: Connection timed out"
    kernel.faults.clear()
    while await check.fault():
        await asyncio.sleep(0.01)
    assert len(checking.said) == 2


async def test_no_collateral_is_named(checking, monkeypatch):
    fault = await checking(tdx(monkeypatch)[0], None).fault()
    assert fault.startswith("no collateral: `attestation.collateral` names no files")


@pytest.mark.parametrize(
    ("machine", "collateral", "words"),
    [
        ({"attributes": SEPT_VE_DISABLE | 1}, {}, "debug off"),
        ({}, {"revoked": True}, "revocation"),
        ({}, {"tcb_status": "Revoked"}, "TCB"),
    ],
)
async def test_what_no_policy_accepts_is_a_fault(checking, monkeypatch, machine, collateral, words):
    kernel, made = tdx(monkeypatch, **machine)
    assert f"({words}) failed" in await checking(kernel, made.collateral(**collateral)).fault()


async def test_what_some_policy_accepts_is_a_warning(checking, monkeypatch):
    kernel, machine = tdx(monkeypatch)
    assert await checking(kernel, machine.collateral(tcb_status="OutOfDate")).fault() == ""
    tcb, boot = checking.said[0]["warnings"]
    assert "found OutOfDate" in tcb and "no boot log" in boot


async def test_a_bug_in_the_check_is_a_fault(checking, monkeypatch):
    monkeypatch.setattr(self_check, "log_bug", checking.said.append)
    monkeypatch.setattr(self_check, "_judge", lambda _: 1 / 0)
    kernel, machine = tdx(monkeypatch)
    assert "ZeroDivisionError" in await checking(kernel, machine.collateral()).fault()


def test_serve_is_not_ready_under_a_root_that_is_not_the_vendors(deploy):
    with software_tpm() as tpm, azure_vm(tpm, tpm.provision(), hardware.Amd()) as vm:
        manager = deploy(tee="auto", attestation=vm.settings | {"boot_log": str(tpm.log_path)})
        answer = manager.admin("GET", "/readyz")
    assert (answer.status, answer.json()["status"]) == (503, "not_ready")
    assert "AMD's roots" in answer.json()["reason"]
    assert "AMD's roots" in eventually(lambda: manager.logged("self_check_failed"))[0]["reason"]
