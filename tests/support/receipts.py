"""Receipts and bundles, as an honest manager and client would make them."""

import time
from dataclasses import replace

from tests.support.stand_in import DIGEST, Enclave
from tollhouse import Bundle, Receipt
from tollhouse.attestation import binding
from tollhouse.attestation.bundle import Exchange, Session
from tollhouse.attestation.encoding import sha256
from tollhouse.attestation.receipts import sign_receipt

ENCLAVE = Enclave()


def new_receipt(**changes):
    receipt = Receipt(
        call_id="c" * 32,
        payer="payer",
        issuer="https://id.example",
        app="browser",
        tool="browse",
        credits=5000,
        image_digest=f"sha256:{DIGEST.hex()}",
        manifest_hash=sha256(ENCLAVE.manifest),
        profile="dev",
        time=int(time.time()),
        request_hash=sha256(b"POST /browse?a=1\nask\ning"),
        response_hash=sha256(b"200\nanswer"),
    )
    return replace(receipt, **changes)


def new_bundle(enclave=ENCLAVE, **changes):
    value = binding.challenge_data(sha256(enclave.spki), b"c" * 32, b"e" * 32)
    report_data, proofs = binding.batch_data([value, bytes(64), b"x" * 64])
    return Bundle(
        sign_receipt(new_receipt(**changes), enclave.key),
        Session(enclave.spki, b"c" * 32, b"e" * 32, tuple(proofs[0])),
        enclave.provider.quote(report_data),
        enclave.provider.collateral(),
        enclave.manifest,
        Exchange("POST", "/browse?a=1", b"ask\ning", 200, b"answer"),
    )
