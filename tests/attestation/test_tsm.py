import asyncio
import errno
import os
import time

import pytest

from tests.support.azure import NO_AZURE
from tests.support.hardware import Amd, Tsm
from tollhouse.attestation import binding, layouts, tsm
from tollhouse.attestation.collateral import CollateralSource
from tollhouse.attestation.errors import ProviderError
from tollhouse.attestation.policy import Policy
from tollhouse.attestation.providers import open_provider
from tollhouse.attestation.simulator import Simulator
from tollhouse.attestation.verify import Trust, verify_evidence
from tollhouse.proxy.evidence.quotes import Quotes

DATA = bytes(range(64))
SIMULATOR = Simulator()


def tdx_kernel(**options):
    return Tsm("tdx_guest", lambda data, _: SIMULATOR.quote(data), **options)


def snp_kernel(amd, **options):
    return Tsm("sev_guest", lambda data, level: amd.report(data, vmpl=level), **options)


def provider_on(kernel, source=None):
    pauses = []
    return tsm.TsmProvider(kernel, source, pauses.append), pauses


def test_tdx_quote():
    kernel = tdx_kernel()
    provider, pauses = provider_on(kernel)
    assert (provider.tee, provider.simulated) == ("tdx", False)
    assert [layouts.report_data_of(provider.quote(DATA)) for _ in range(2)] == [DATA, DATA]
    assert (kernel.quotes, kernel.entries, pauses) == (2, {}, [])


def test_snp_report_comes_with_the_hosts_certificates_and_verifies(monkeypatch, tmp_path):
    amd = Amd(monkeypatch=monkeypatch)
    (tmp_path / "amd.json").write_bytes(amd.collateral(with_vcek=False))
    kernel = snp_kernel(amd, auxblob=amd.certificate_table(), privlevel_floor=2)
    provider, _ = provider_on(kernel, CollateralSource([tmp_path / "amd.json"]))
    evidence, now = provider.quote(DATA), int(time.time())
    report = verify_evidence(
        evidence, provider.collateral(), Trust(Policy()), now, pins_required=False
    )
    assert (provider.tee, report.findings.report_data) == ("sev-snp", DATA)
    assert report.measurements["vmpl"] == "2"


def test_snp_requests_are_spaced_so_that_the_host_never_throttles_them(monkeypatch):
    monkeypatch.setattr(tsm, "PAUSE_SECONDS", 1000)
    provider, pauses = provider_on(snp_kernel(Amd()))
    assert len(provider.quote(DATA)) == 1184
    assert not pauses
    provider.quote(DATA)
    assert len(pauses) == 1


@pytest.mark.parametrize("fault", [errno.EBUSY, errno.EINTR, "empty", "race", "stale"])
@pytest.mark.parametrize("tee", ["tdx", "snp"])
def test_a_passing_fault_is_tried_again_but_not_for_ever(fault, tee):
    kernel = tdx_kernel() if tee == "tdx" else snp_kernel(Amd())
    provider, pauses = provider_on(kernel)
    kernel.faults = [fault, fault]
    evidence = provider.quote(DATA)
    assert layouts.report_data_of(evidence) == DATA
    assert tee == "tdx" or layouts.SnpReport(evidence).vmpl == 0
    assert (kernel.faults, len(pauses)) == ([], 2)
    kernel.faults = [fault] * 4
    with pytest.raises(ProviderError, match="gave no evidence"):
        provider.quote(DATA)
    assert (kernel.faults, kernel.entries) == ([fault], {})


@pytest.mark.parametrize("fault", [errno.EIO, errno.ETIMEDOUT, errno.EFBIG, errno.EINVAL])
def test_a_lasting_fault_is_reported_at_once(fault):
    kernel = tdx_kernel(faults=[fault, fault])
    with pytest.raises(ProviderError, match=os.strerror(fault)):
        provider_on(kernel)[0].quote(DATA)
    assert (kernel.faults, kernel.entries) == ([fault], {})


def test_no_hardware_is_an_error_and_never_a_simulation(tmp_path):
    with pytest.raises(ProviderError, match="no TDX or SEV-SNP hardware"):
        provider_on(Tsm(None, None))
    with pytest.raises(ProviderError, match='"arm_cca_guest" is neither'):
        provider_on(Tsm("arm_cca_guest", None))
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(ProviderError, match="no TDX or SEV-SNP hardware"):
            open_provider("auto", report_dir=str(folder), **NO_AZURE)
    assert not list(tmp_path.iterdir())


def test_auto_takes_the_kernels_tee_and_a_named_one_must_match(monkeypatch):
    monkeypatch.setattr("tollhouse.attestation.providers.Path", lambda _: tdx_kernel())
    assert open_provider("auto", **NO_AZURE).tee == open_provider("tdx", **NO_AZURE).tee == "tdx"
    with pytest.raises(ProviderError, match="this machine is tdx"):
        open_provider("sev-snp", **NO_AZURE)


def test_collateral_needs_a_source(tmp_path):
    with pytest.raises(ProviderError, match=r"attestation\.collateral"):
        provider_on(tdx_kernel())[0].collateral()
    with pytest.raises(ProviderError, match="absent"):
        provider_on(tdx_kernel(), CollateralSource([tmp_path / "absent"]))[0].collateral()


async def test_a_one_second_quote_serves_a_whole_batch_and_leaves_the_event_loop_free():
    kernel = tdx_kernel(seconds=1)
    quotes, values = Quotes(provider_on(kernel)[0]), [n.to_bytes(64) for n in range(500)]
    batch = asyncio.gather(*(quotes.batched(value, "client") for value in values))
    turns_during_the_quote = 0
    while not batch.done():
        turns_during_the_quote += bool(kernel.entries)
        await asyncio.sleep(0.01)
    quotes.close()
    assert (kernel.quotes, turns_during_the_quote > 0) == (1, True)
    for value, result in zip(values, batch.result(), strict=True):
        assert binding.proven_data(value, result.proof) == layouts.report_data_of(result.quote)
