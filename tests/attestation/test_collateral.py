"""Collateral from local mocks of Intel's and AMD's services, and from files."""

import json
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from tests.support.hardware import Amd
from tollhouse.attestation import certificates, collateral, fetching, layouts
from tollhouse.attestation.authority import Authority
from tollhouse.attestation.collateral import CollateralSource
from tollhouse.attestation.errors import CollateralError, EvidenceError
from tollhouse.attestation.examine import examine
from tollhouse.attestation.simulator import Simulator

SIMULATOR = Simulator()
QUOTE = SIMULATOR.quote(bytes(64))


@pytest.fixture
def service():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            if server.throttled:
                self.send_response(429)
                if retry_after := server.throttled.pop(0):
                    self.send_header("Retry-After", retry_after)
                return self.end_headers()
            if self.path not in server.pages:
                return self.send_error(404)
            body, headers = server.pages[self.path]
            self.send_response(200)
            for name, value in headers.items():
                self.send_header(name, quote(value))
            self.end_headers()
            return self.wfile.write(body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.pages, server.asked, server.throttled = {}, [], []
        server.source = CollateralSource([f"http://127.0.0.1:{server.server_port}/"])
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def pccs_pages():
    parts = json.loads(SIMULATOR.collateral())

    def signed(name, member, header):
        body = f'{{"{member}": {parts[name]}, "signature": "{parts[f"{name}_signature"]}"}}'
        return body.encode(), {header: parts[f"{name}_issuer_chain"]}

    return {
        "/sgx/certification/v4/pckcrl?ca=platform&encoding=der": (
            bytes.fromhex(parts["pck_crl"]),
            {"SGX-PCK-CRL-Issuer-Chain": parts["pck_crl_issuer_chain"]},
        ),
        "/sgx/certification/v4/rootcacrl": (parts["root_ca_crl"].encode(), {}),
        "/tdx/certification/v4/tcb?fmspc=00DE00DE0000": signed(
            "tcb_info", "tcbInfo", "TCB-Info-Issuer-Chain"
        ),
        "/tdx/certification/v4/qe/identity": signed(
            "qe_identity", "enclaveIdentity", "SGX-Enclave-Identity-Issuer-Chain"
        ),
    }


def test_intel_collateral_verifies_and_is_cached(service, monkeypatch):
    service.pages = pccs_pages()
    document = service.source.for_evidence(QUOTE)
    with_root = json.loads(document) | {
        "development_root": certificates.pem(SIMULATOR.root).decode()
    }
    assert examine(QUOTE, json.dumps(with_root).encode(), int(time.time())).tcb_status == "UpToDate"
    assert service.source.for_evidence(SIMULATOR.quote(b"x" * 64)) == document
    assert len(service.asked) == 4


def test_the_last_answer_outlasts_an_outage_and_is_then_replaced(service, monkeypatch):
    monkeypatch.setattr(collateral, "CACHE_SECONDS", 0)
    service.pages = pccs_pages()
    first = service.source.for_evidence(QUOTE)
    service.pages = {}
    assert service.source.for_evidence(QUOTE) == first
    service.pages = pccs_pages()
    assert service.source.for_evidence(QUOTE) != first


@pytest.mark.parametrize(
    ("page", "body", "words"),
    [
        ("/sgx/certification/v4/rootcacrl", None, "rootcacrl answered 404"),
        ("/tdx/certification/v4/qe/identity", b"<html>", "cannot be read"),
        ("/tdx/certification/v4/qe/identity", b"{}", "no signed enclaveIdentity"),
        ("/tdx/certification/v4/qe/identity", b" " * (1024 * 1024 + 1), "more than"),
    ],
    ids=["absent", "html", "empty", "huge"],
)
def test_a_faulty_service_is_named(service, page, body, words):
    service.pages = pccs_pages() | {page: (body, {})}
    if body is None:
        del service.pages[page]
    with pytest.raises(CollateralError, match=words):
        service.source.for_evidence(QUOTE)


@pytest.mark.parametrize("product", ["Milan", "Genoa", "Turin"])
def test_amd_collateral_verifies(service, monkeypatch, product):
    amd = Amd(product, monkeypatch)
    query = ("fmcSPL=1&" if product == "Turin" else "") + "blSPL=3&teeSPL=2&snpSPL=8&ucodeSPL=200"
    service.pages = {
        f"/vcek/v1/{product}/{amd.chip_id.hex()}?{query}": (
            amd.vcek.public_bytes(Encoding.DER),
            {},
        ),
        f"/vcek/v1/{product}/cert_chain": (certificates.pem(amd.ask, amd.ark), {}),
        f"/vcek/v1/{product}/crl": (amd.crl(), {}),
    }
    report = amd.report(bytes(64))
    found = examine(report, service.source.for_evidence(report), int(time.time()))
    assert (found.signature.outcome, found.revocation.outcome) == ("passed", "passed")


def vlek_pages(amd):
    return {
        "/vlek/v1/Milan/cert_chain": (certificates.pem(amd.ask, amd.ark), {}),
        "/vlek/v1/Milan/crl": (amd.crl(), {}),
    }


def test_a_vlek_comes_with_its_report_and_its_issuers_from_amd(service, monkeypatch):
    amd = Amd(monkeypatch=monkeypatch, signer="VLEK")
    service.pages = vlek_pages(amd)
    report = amd.report(bytes(64)) + amd.certificate_table()
    found = examine(report, service.source.for_evidence(report), int(time.time()))
    assert (found.signature.outcome, found.revocation.outcome) == ("passed", "passed")


@pytest.mark.parametrize(
    ("answers", "pauses"), [([""], [10]), (["4", "4", "soon"], [4, 4, 10]), (["0"], [1])]
)
def test_a_429_is_waited_out(service, monkeypatch, answers, pauses):
    amd, slept = Amd(signer="VLEK"), []
    monkeypatch.setattr(fetching, "time", SimpleNamespace(sleep=slept.append))
    service.pages, service.throttled = vlek_pages(amd), answers
    assert json.loads(service.source.for_evidence(amd.report(bytes(64))))["crls"]
    assert slept == pauses


@pytest.mark.parametrize("answers", [[""] * 3, ["3600"]])
def test_a_429_is_not_waited_out_for_ever(service, monkeypatch, answers):
    monkeypatch.setattr(fetching, "time", SimpleNamespace(sleep=lambda _: None))
    service.throttled = answers
    with pytest.raises(CollateralError, match="answered 429"):
        service.source.for_evidence(QUOTE)


@pytest.mark.parametrize("path", ["", "/sgx/certification/v4/", "/tdx/certification/v4"])
def test_a_pccs_as_it_is_installed(service, tmp_path, path):
    """It signs its own certificate, and Intel's tools are given its address with a path."""
    own = Authority.create()
    (tmp_path / "pem").write_bytes(own.cert_pem + own.key_pem)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "pem")
    service.pages, accept = pccs_pages(), service.get_request

    def accept_tls():
        sock, address = accept()
        return tls.wrap_socket(sock, server_side=True), address

    service.get_request = accept_tls
    source = CollateralSource([f"https://127.0.0.1:{service.server_port}{path}"])
    assert "UpToDate" in json.loads(source.for_evidence(QUOTE))["tcb_info"]


def test_the_vendors_own_services_must_prove_their_names():
    for url in ("https://api.trustedservices.intel.com/x", "https://KDSINTF.amd.com"):
        assert fetching.tls_context(url).check_hostname


def test_files_are_read_afresh_and_must_fit_the_platform(tmp_path):
    path = tmp_path / "collateral.json"
    source = CollateralSource([path])
    path.write_bytes(SIMULATOR.collateral(tcb_status="OutOfDate"))
    assert b"OutOfDate" in source.for_evidence(QUOTE)
    path.write_bytes(SIMULATOR.collateral().replace(b"00DE00DE0000", b"90C06F000000"))
    with pytest.raises(CollateralError, match="FMSPC 00DE00DE0000"):
        source.for_evidence(QUOTE)
    path.write_text("{}")
    for evidence in (QUOTE, Amd().report(bytes(64))):
        with pytest.raises(CollateralError, match=r"collateral\.json: not "):
            source.for_evidence(evidence)


def test_files_and_a_service_do_not_mix():
    with pytest.raises(CollateralError, match="not both"):
        CollateralSource(["a.json", "http://127.0.0.1:1"])


def test_only_a_pinned_root_may_say_where_its_crl_is(service, monkeypatch):
    key = certificates.new_key()
    address = x509.UniformResourceIdentifier(f"http://127.0.0.1:{service.server_port}/root.der")
    points = x509.CRLDistributionPoints([x509.DistributionPoint([address], None, None, None)])
    valid = (SIMULATOR.root.not_valid_before_utc, SIMULATOR.root.not_valid_after_utc)
    builder = certificates.draft("root", key.public_key(), valid, ca=True)
    root = certificates.sign(builder.add_extension(points, False), SIMULATOR.root, key)
    service.pages = pccs_pages() | {"/root.der": (b"\x30\x00", {})}
    del service.pages["/sgx/certification/v4/rootcacrl"]
    with pytest.raises(CollateralError, match="404"):
        service.source.for_evidence(QUOTE + certificates.pem(root))
    assert "/root.der" not in service.asked
    monkeypatch.setattr(layouts, "INTEL_ROOTS", {layouts.fingerprint(root)})
    document = service.source.for_evidence(QUOTE + certificates.pem(root))
    assert json.loads(document)["root_ca_crl"] == "3000"


@pytest.mark.parametrize("part", ["issuer", "key usage"])
def test_a_damaged_pck_certificate_is_named(tmp_path, part):
    pck = layouts.pck_chain(QUOTE)[0]
    field = pck.issuer.public_bytes() if part == "issuer" else b"\x03\x02\x07\x80"
    der = pck.public_bytes(Encoding.DER).replace(field, field[:-1] + b"\xff")
    damaged = certificates.pem(x509.load_der_x509_certificate(der))
    (tmp_path / "c.json").write_bytes(SIMULATOR.collateral())
    source = CollateralSource([tmp_path / "c.json"])
    with pytest.raises(EvidenceError, match="no readable PCK"):
        source.for_evidence(QUOTE.replace(certificates.pem(pck), damaged))


def test_a_damaged_name_in_amds_certificates_fails_the_evidence(monkeypatch):
    amd = Amd(monkeypatch=monkeypatch)
    report, now = amd.report(bytes(64)), int(time.time())
    crl = amd.crl().replace(b"ARK-Milan", b"ARK-Mila\xff")
    document = json.dumps(json.loads(amd.collateral()) | {"crls": [crl.hex()]}).encode()
    assert "collateral is damaged" in examine(report, document, now).signature.detail
    table = amd.certificate_table().replace(b"SEV-Milan", b"SEV-Mila\xff")
    assert "table is damaged" in examine(report + table, amd.collateral(), now).signature.detail
