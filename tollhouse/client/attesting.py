"""Attests a new connection. Nothing here sends a token or a caller's bytes."""

import asyncio
import functools
import secrets
import time
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import msgspec
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from tollhouse.attestation import binding, hcl
from tollhouse.attestation.bundle import Session
from tollhouse.attestation.certificates import UNREADABLE, parsed
from tollhouse.attestation.collateral import CollateralSource
from tollhouse.attestation.encoding import b64u, from_b64u, sha256, spki
from tollhouse.attestation.report import Report, VerificationError
from tollhouse.attestation.verify import Presented, Trust, leaf_claims, verify
from tollhouse.client.attestation import Attestation
from tollhouse.client.connection import HttpConnection
from tollhouse.client.errors import ConnectionFailed
from tollhouse.client.messages import Message, Origin
from tollhouse.client.serials import Serials
from tollhouse.client.transport import AnswerHead, Request, read_all
from tollhouse.manifest.errors import ManifestError
from tollhouse.manifest.served import Served, read_served
from tollhouse.wire.charges import STORE_HEADER

ATTEST_SECONDS = 30  # for all of connecting and attesting, waits for a busy VM included
DOCUMENTS_SECONDS = 600
EVIDENCE_BYTES = 64 * 1024
DOCUMENT_BYTES = 16 * 1024 * 1024
BUSY_ATTEMPTS = 4
BRIEF_PAUSES = ("0", "1", "2")  # values of Retry-After that mean a full queue, not a fault
# The ages that the protocol allows. Freshness itself comes from the session binding.
OLDEST_SECONDS = 24 * 3600 + 300
SKEW_SECONDS = 300


class LeafReplaced(ConnectionFailed):
    """The app changed while we were attesting it. A new connection will see the new one."""


class _Evidence(msgspec.Struct):
    v: int
    mode: str
    tee: str
    quote: str
    quote_time: str
    proof: list[str] | None = None
    client_evidence: str | None = None


@dataclass(frozen=True, slots=True)
class _Documents:
    """What evidence is held against. Each is fetched only if the policy needs it."""

    collateral: bytes | None = None
    boot_log: bytes | None = None
    release: bytes | None = None


class Attester:
    """Keeps what the connections to one manager share: its documents and its price list."""

    def __init__(self, origin: Origin, trust: Trust, source: CollateralSource | None) -> None:
        self._origin = origin
        self._trust = trust
        self._source = source
        self._fetching = asyncio.Lock()
        self._asking_source = asyncio.Lock()
        self._manifest: tuple[bytes, bytes] | None = None  # its hash, and itself
        self._documents = _Documents()
        self._documents_time = float("-inf")
        self._serials = Serials(trust.policy.publisher) if trust.policy.publisher else None

    async def attest(self, connection: HttpConnection) -> tuple[Attestation, str]:
        """With the name of the manager's store of keys."""
        chain, key, manifest_hash = _read_leaf(connection)
        session, evidence, store = await self._evidence(connection, key)
        manifest = await self._served_manifest(connection, manifest_hash)
        documents, shared = await self._shared_documents(connection, evidence)
        while True:
            presented = Presented(
                chain=chain,
                host=self._origin.host,
                mode=session.mode,
                evidence=evidence,
                expected_report_data=session.report_data(),
                collateral=documents.collateral,
                manifest=manifest,
                boot_log=documents.boot_log,
                release=documents.release,
            )
            try:
                report = self._verify(presented)
            except VerificationError:
                if not shared:
                    raise
                # What another connection fetched may be another machine's, or have expired.
                documents, shared = await self._own_documents(connection, evidence), False
            else:
                served = None if manifest is None else read_price_list(manifest)
                attestation = Attestation(
                    **vars(report), served=served, presented=presented, session=session
                )
                return attestation, store

    def _verify(self, presented: Presented) -> Report:
        if self._serials is None:
            return verify(presented, self._trust, int(time.time()))
        newest = self._serials.newest()
        failure = None
        try:
            report = verify(
                presented, replace(self._trust, newest_release=newest), int(time.time())
            )
        except VerificationError as error:
            report, failure = error.attestation, error
        # Also if it refuses this VM: that may be just what the publisher signed it for.
        if report.release and report.release.serial > newest:
            self._serials.note(report.release.serial)
        if failure:
            raise failure
        return report

    async def _evidence(self, connection: HttpConnection, key: bytes) -> tuple[Session, bytes, str]:
        context = secrets.token_bytes(binding.CONTEXT_BYTES)
        # Never `deterministic`: it binds no session, so a stolen key could relay it.
        for mode in ("batched", "challenge"):
            ask = {"v": 2, "mode": mode, "leaf": b64u(sha256(key)), "context": b64u(context)}
            message = Message(self._origin, "POST", "/__privasys/attest", json=ask)
            head, body = await self._fetch(connection, message, EVIDENCE_BYTES)
            if head.status != 400:
                break
        if head.status != 200:
            raise ConnectionFailed(f"{self._origin} gave no evidence: it answered {head.status}")
        try:
            evidence, proof = _read_evidence(body, mode)
        except (ValueError, RecursionError) as error:
            raise ConnectionFailed(f"{self._origin} gave unusable evidence: {error}") from None
        exported = connection.exported(binding.EXPORTER_LABEL, context)
        return Session(key, context, exported, proof), evidence, head.headers.get(STORE_HEADER, "")

    async def _served_manifest(
        self, connection: HttpConnection, attested_hash: bytes | None
    ) -> bytes | None:
        if attested_hash is None:
            return None
        async with self._fetching:
            if self._manifest is None or self._manifest[0] != attested_hash:
                if (body := await self._document(connection, "/__privasys/manifest")) is None:
                    return None
                self._manifest = (sha256(body), body)
            return self._manifest[1]

    async def _shared_documents(
        self, connection: HttpConnection, evidence: bytes
    ) -> tuple[_Documents, bool]:
        """The latest documents, and whether another connection fetched them."""
        async with self._fetching:
            if time.monotonic() - self._documents_time < DOCUMENTS_SECONDS:
                return self._documents, True
            return await self._own_documents(connection, evidence), False

    async def _own_documents(self, connection: HttpConnection, evidence: bytes) -> _Documents:
        policy = self._trust.policy
        collateral = await self._collateral(connection, evidence)
        boot_log = release = None
        if policy.publisher:
            release = await self._document(connection, "/__privasys/release")
        if policy.publisher or policy.boot:
            boot_log = await self._document(connection, "/__privasys/boot-log")
        documents = _Documents(collateral, boot_log, release)
        self._documents, self._documents_time = documents, time.monotonic()
        return documents

    async def _collateral(self, connection: HttpConnection, evidence: bytes) -> bytes | None:
        if self._source is None:
            return await self._document(connection, "/__privasys/collateral")
        async with self._asking_source:  # so that a service's cached answer serves the others
            return await asyncio.to_thread(self._source.for_evidence, evidence)

    async def _document(self, connection: HttpConnection, path: str) -> bytes | None:
        head, body = await self._fetch(
            connection, Message(self._origin, "GET", path), DOCUMENT_BYTES
        )
        return body if head.status == 200 else None

    async def _fetch(
        self, connection: HttpConnection, message: Message, most_bytes: int
    ) -> tuple[AnswerHead, bytes]:
        for attempts_left in reversed(range(BUSY_ATTEMPTS)):
            head = await connection.send(Request(message, ATTEST_SECONDS))
            body = await read_all(connection.read, most_bytes)
            if head.status == 421:
                raise LeafReplaced(f"{self._origin} keeps answering 421, misdirected")
            pause = head.headers.get("Retry-After", "")
            if head.status != 503 or not attempts_left or pause not in BRIEF_PAUSES:
                break
            await asyncio.sleep(int(pause))
        return head, body


def _read_leaf(connection: HttpConnection) -> tuple[list[x509.Certificate], bytes, bytes | None]:
    try:
        chain = connection.chain()
        return chain, spki(parsed(chain[0]).public_key()), leaf_claims(chain[0]).manifest_hash
    except (*UNREADABLE, UnsupportedAlgorithm) as error:
        raise ConnectionFailed(f"the server's certificate cannot be read: {error}") from None


def _read_evidence(body: bytes, mode: str) -> tuple[bytes, tuple[bytes, ...] | None]:
    answer = msgspec.json.decode(body, type=_Evidence)
    if (answer.v, answer.mode) != (2, mode):
        raise ValueError(f"we asked for version 2 in {mode} mode, and got another")
    if answer.tee not in ("tdx", "sev-snp", *hcl.HARDWARE):
        raise ValueError(f"the TEE {answer.tee[:32]!r} is neither tdx nor sev-snp")
    if answer.client_evidence == "required":
        raise ValueError("it demands evidence of its callers, which this client cannot give")
    minted = datetime.strptime(answer.quote_time[:32], binding.TIME_FORMAT).replace(tzinfo=UTC)
    if not -SKEW_SECONDS <= time.time() - minted.timestamp() <= OLDEST_SECONDS:
        raise ValueError(f"it is dated {answer.quote_time}; check both clocks")
    proof = tuple(map(from_b64u, answer.proof or ())) if mode == "batched" else None
    return from_b64u(answer.quote), proof


@functools.lru_cache(maxsize=16)
def read_price_list(manifest: bytes) -> Served:
    try:
        return read_served(manifest)
    except ManifestError as error:
        raise ConnectionFailed(str(error)) from None
