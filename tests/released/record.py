"""Uses the release as an operator and callers would, and saves what it stored and what it said.

`make` runs this in a scratch folder, where `tollhouse` and `tests` are the release's own.
"""

import base64
import json
import shutil
import subprocess
import sys
import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization

from tests.ledger import postgres
from tests.support.components import ECHO, component
from tests.support.manager import Manager, eventually
from tollhouse.attestation import certificates, leaf
from tollhouse.attestation.policy import Policy, SnpPin, TdxPin
from tollhouse.ledger import Ledger, read_page

MANAGER = "https://manager.example"
APPS = "/api/v1/containers"
REPORTS = [
    *("balances", "balances --pockets", "earnings", "invoices", "apps", "parked --all"),
    *(f"statement {name}" for name in ("payer", "developer", "debtor", "regular")),
]


def tollhouse(*arguments):
    return subprocess.check_output([sys.executable, "-m", "tollhouse", *arguments], text=True)


def accepted(response):
    assert 200 <= response.status < 300, response.body
    return response


def described(response):
    return {
        "status": response.status,
        "headers": response.headers.items(),
        "body": response.body.decode(),
    }


def start(manager, folder):
    digest = tollhouse("manifest", "layout", "manifest.json", folder / "image").strip()
    Path("built.wasm").write_bytes(component({"echo": ECHO}))
    tollhouse("wasm", "annotate", "shop.wit", "built.wasm", "-o", "shop.wasm")
    image = {"image": f"registry.example/browser@{digest}", "port": 8000}
    served = image | {"layout": str(folder / "image"), "upstream": manager.app.url}
    # An unload lasts while its entry is unchanged, so this path is the same on every machine.
    retired = {"name": "retired", "wasm": "/proc/self/cwd/shop.wasm", "max_seconds": 5}
    containers = [
        {"name": "browser", "hostname": "localhost"},
        {"name": "paused", "hostname": "paused.test"},
    ]
    manager.config["apps"] = [*(entry | served for entry in containers), retired]
    manager.start()
    return {"containers": [entry | image for entry in containers], "retired": retired}


def install_lasting_ca(manager):
    """The one that the manager made for itself would expire in ten years."""
    name = certificates.common_name(x509.load_pem_x509_certificate(manager.ca.read_bytes()))
    key = certificates.new_key()
    valid = datetime(2020, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    cert_pem = certificates.pem(certificates.new_root(name, key, valid)).decode()
    key_pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()
    warning = "A throwaway test key. It is public, and protects nothing.\n"
    accepted(
        manager.admin("PUT", "/api/v1/tls", {"ca_cert": cert_pem, "ca_key": warning + key_pem})
    )
    manager.tls.load_verify_locations(cadata=cert_pem)
    manager.restart()


def operate(manager):
    servers = [{"url": "https://b.example/verify"}, {"url": "https://a.example/verify"}]
    accepted(manager.admin("PUT", "/api/v1/attestation-servers", {"servers": servers}))
    accepted(manager.admin("DELETE", f"{APPS}/retired"))
    wasm = base64.b64encode(Path("shop.wasm").read_bytes()).decode()
    load = {"name": "shop", "hostname": "shop.test", "wasm": wasm, "owners": ["developer"]}
    accepted(manager.admin("POST", APPS, load))
    eventually(lambda: manager.admin("GET", "/readyz").status == 200)


def sell(manager):
    """Seqs 1 to 6, which the ledger settles."""
    accepted(manager.request("POST", "/browse", manager.approval(), host="paused.test"))
    freeze = {"frozen": True, "reason": "credits_exhausted"}
    accepted(manager.admin("POST", f"{APPS}/paused/freeze", freeze))
    echo = "/rpc/shop/echo", manager.approval(9), b'{"text": "hello"}'
    accepted(manager.request("POST", *echo, host="shop.test"))
    for subject in ("payer", "debtor", "regular", "payer"):
        accepted(manager.pay(headers=manager.approval(subject=subject)))


def keep_books(location, page, issuer, now):
    """Returns the list of blocked payers."""
    with Ledger(location, clock=lambda: now) as ledger:
        for app in ("browser", "shop"):  # not "paused", whose fee is parked
            ledger.register(app, owner="developer", manager=MANAGER, issuer=issuer)
        ledger.topup("payer", 1_000_000, key="order-1042", note="by card")
        ledger.reverse(ledger.topup("payer", 77).transaction)
        ledger.set_overdraft("regular", 10_000)
        ledger.settle(MANAGER, read_page(json.dumps(page).encode()))
        ledger.refund(page["api_fees"][2]["call_id"])
        ledger.bill("developer", 100)
        ledger.pay_invoice(ledger.invoice("developer", 1000).transaction)
        ledger.invoice("developer", 500)
        blocked = ledger.blocklist(MANAGER)
    return {"version": blocked.version, "payers": sorted(blocked.payers), "owners": blocked.owners}


def reports_of(location):
    return {
        report: json.loads(tollhouse("ledger", "--db", location, *report.split(), "--json"))
        for report in REPORTS
    }


def settle(manager, folder):
    page = manager.feed()
    facts = page, manager.issuer.url, time.time()
    sqlite, programs = str(folder / "ledger.db"), postgres.find_programs()
    blocked, reports = keep_books(sqlite, *facts), reports_of(sqlite)
    with postgres.running(programs) as server:
        url = server.new_database()
        assert (keep_books(url, *facts), reports_of(url)) == (blocked, reports)
        dump = subprocess.check_output([programs / "pg_dump", "--inserts", "-O", url], text=True)
    # Without comments and psql's own commands, any client can run it.
    lines = [line for line in dump.splitlines() if line and not line.startswith(("--", "\\"))]
    (folder / "ledger.sql").write_text("\n".join(lines) + "\n")
    accepted(manager.admin("PUT", "/api/v1/blocked-payers", blocked))
    manager.feed(f"ack=5&epoch={page['epoch']}")  # so seq 6 is settled, but not acknowledged
    return {"blocked": blocked, "reports": reports}


def use_keys(manager):
    """Seqs 7 and 8."""
    cookies = [(b"Set-Cookie", b"a=1"), (b"Set-Cookie", b"b=2")]
    manager.app.script = lambda seen: seen.answer(201, b"delivered", cookies)
    delivered = accepted(manager.pay(headers={"Idempotency-Key": "delivered"}))

    manager.app.reset()
    left = threading.Event()
    manager.app.script = lambda seen: (left.wait(), seen.answer(body=b"undelivered"))
    with manager.begin(headers={"Idempotency-Key": "undelivered"}):
        eventually(lambda: manager.app.requests)
    time.sleep(1)  # for the manager to see that the caller has left
    left.set()
    eventually(lambda: manager.fees()[-1]["seq"] == 8)

    manager.app.script = lambda seen: seen.close()
    assert manager.pay(headers={"Idempotency-Key": "unknown"}).status == 502
    unknown = manager.pay(headers={"Idempotency-Key": "unknown"}).headers["X-Billing-Call-Id"]
    return {"delivered": described(delivered), "unknown_call_id": unknown}


def ask_for_receipts(manager, folder):
    """Seqs 9 and 10."""
    manager.app.script = lambda seen: (
        seen.start_stream(),
        seen.chunk(b"data: 1\n\n"),
        time.sleep(0.2),
        seen.chunk(b""),
    )
    stream = accepted(manager.pay(headers={"X-Billing-Receipt": "request"}))
    target = f"/__privasys/receipts/{stream.headers['X-Billing-Call-Id']}"
    kept = accepted(manager.request("GET", target, manager.approval())).json()

    manager.app.reset()
    Path("token").write_text(manager.token())
    trust = "--allow-simulated", "--policy", folder / "policy.toml"
    tollhouse("attest", manager.url, "--ca", manager.ca, trust[0], "--save-policy", trust[2])
    paying = "--token-file", "token", "--max-price", "5000", "--data", "{}"
    bundle = folder / "receipt.json"
    tollhouse("call", f"{manager.url}/browse", *trust, *paying, "--receipt", bundle)
    verified = json.loads(tollhouse("receipt", "verify", bundle, *trust, "--json"))
    return {"stream_receipt": kept, "verified": verified}


def write_policy_with_every_key(folder):
    policy = Policy(
        profiles=("production", "dev"),
        image_digests=(f"sha256:{'01' * 32}",),
        price_lists=(),
        command=("serve", '--name="café"'),
        volumes=("data:/data:ro",),
        machines=("02" * 16,),
        tdx_statuses=("UpToDate", "SWHardeningNeeded"),
        snp_minimum_tcb={"snp": 24, "microcode": 219},
        snp_crl_required=False,
        tdx=(TdxPin(mrtd="a" * 96, **{f"rtmr{n}": str(n) * 96 for n in range(4)}),),
        snp=(SnpPin(measurement="b" * 96, host_data="c" * 64, vmpl=2),),
    )
    (folder / "policy-with-every-key.toml").write_text(policy.to_toml())


def observe(manager):
    with manager.connect("127.0.0.1") as sock:
        platform = x509.load_der_x509_certificate(sock.getpeercert(binary_form=True))
    stated = {each.oid.dotted_string: each.value for each in platform.extensions}
    oids = leaf.INSTANCE_ID, leaf.ATTESTATION_SERVERS, leaf.WORKLOADS
    return {
        "time": int(time.time()),
        "issuer": manager.issuer.url,
        "feed": manager.feed(),
        "status": manager.admin("GET", "/api/v1/status").json(),
        "platform_leaf": {oid: stated[oid].value.hex() for oid in oids},
        "manifests": {
            host: accepted(manager.request("GET", "/__privasys/manifest", host=host)).body.decode()
            for host in ("localhost", "shop.test")
        },
    }


def main(folder):
    assert Path(leaf.__file__).is_relative_to(Path.cwd()), "this is not the release's code"
    folder.mkdir()
    with closing(Manager(Path.cwd(), apps=[])) as manager:
        said = start(manager, folder)
        install_lasting_ca(manager)
        operate(manager)
        sell(manager)
        said |= settle(manager, folder) | use_keys(manager) | ask_for_receipts(manager, folder)
        said |= observe(manager)
    write_policy_with_every_key(folder)
    shutil.copytree(manager.state_dir, folder / "state")
    (folder / "said.json").write_text(json.dumps(said, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
