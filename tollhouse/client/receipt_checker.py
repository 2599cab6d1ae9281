"""Watches one call's bytes, so that its receipt can be held against what really happened."""

import copy
from typing import Self

from cryptography.hazmat.primitives.asymmetric import ec

from tollhouse.attestation.bundle import Bundle, Exchange
from tollhouse.attestation.certificates import pem
from tollhouse.attestation.receipts import (
    ReceiptError,
    read_receipt,
    request_hasher,
    response_hasher,
)
from tollhouse.client.consent import Offer
from tollhouse.client.messages import Message
from tollhouse.client.sums import redo_sum

KEPT_BYTES = 16 * 1024 * 1024  # beyond that, a bundle has only the hashes of the bodies


class ReceiptChecker:
    def __init__(self, message: Message, offer: Offer) -> None:
        self._method, self._target = message.method, message.target
        self._offer = offer
        self._status = 0
        self._response = response_hasher(0)
        self._request = request_hasher(message.method, message.target)
        self._bodies: tuple[bytearray, bytearray] | None = (bytearray(), bytearray())

    def sent(self, piece: bytes) -> None:
        self._request.update(piece)
        self._keep(0, piece)

    def answered(self, status: int) -> None:
        self._status = status
        self._response = response_hasher(status)

    def received(self, piece: bytes) -> None:
        self._response.update(piece)
        self._keep(1, piece)

    def without_bodies(self) -> Self:
        light = copy.copy(self)
        light._bodies = None
        return light

    def bundle(self, compact: str, call_id: str | None, charged: int, whole: bool = True) -> Bundle:
        """Of an answer that is not `whole`, the manager may have sent more than arrived."""
        if (attestation := self._offer.attestation) is None:
            raise ReceiptError("only an attested connection can prove one")
        key, presented = attestation.leaf.public_key(), attestation.presented
        if not isinstance(key, ec.EllipticCurvePublicKey) or presented.manifest is None:
            raise ReceiptError("this leaf cannot sign receipts")
        receipt = read_receipt(compact, key)
        if receipt.manifest_hash != attestation.manifest_hash:  # as in a replay
            raise ReceiptError("the price list under which the call was made is no longer served")
        observed: list[tuple[str, object]] = [
            ("call_id", call_id),
            ("credits", charged),
            ("image_digest", attestation.image_digest),
            ("profile", attestation.profile),
            ("request_hash", self._request.digest()),
        ]
        if whole:
            observed.append(("response_hash", self._response.digest()))
        for name, value in observed:
            if getattr(receipt, name) != value:
                raise ReceiptError(f"the receipt's {name} is not that of this call")
        bundle = Bundle(
            compact,
            attestation.session,
            presented.evidence,
            presented.collateral,
            presented.manifest,
            self._exchange() if receipt.response_hash == self._response.digest() else None,
            pem(*presented.chain) if attestation.rests_on_ca else None,
            presented.boot_log,
            presented.release,
        )
        redo_sum(bundle, receipt, attestation.served.manifest if attestation.served else None)
        return bundle

    def _exchange(self) -> Exchange | None:
        if self._bodies is None:
            return None
        request, response = map(bytes, self._bodies)
        return Exchange(self._method, self._target, request, self._status, response)

    def _keep(self, side: int, piece: bytes) -> None:
        if self._bodies is not None:
            self._bodies[side].extend(piece)
            if sum(map(len, self._bodies)) > KEPT_BYTES:
                self._bodies = None
