"""One sealed session through a gateway. Nothing that is not sealed is believed."""

import asyncio
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import aiohttp
import msgspec
from multidict import CIMultiDict
from yarl import URL

from tollhouse.attestation.certificates import new_key
from tollhouse.attestation.encoding import b64u, from_b64u
from tollhouse.attestation.sealed import channel as sealed
from tollhouse.attestation.sealed.channel import (
    Channel,
    RequestHead,
    ResponseHead,
    SealError,
    SessionKeys,
)
from tollhouse.client.errors import ConnectionFailed, SessionKeyChanged
from tollhouse.client.faults import CLOSED_EARLY, describe
from tollhouse.client.messages import Origin
from tollhouse.client.transport import read_all

BOOTSTRAP_SECONDS = 30
_BOOTSTRAP_BYTES = 16 * 1024
_REQUESTS_A_SESSION = 2**32
# Well inside the manager's default of 900: a call that meets an expired session is left in doubt.
_IDLE_SECONDS = 600


class Unproven(ConnectionError):
    """What came back is not the enclave's answer to this request."""

    def __init__(self, reason: str, status: int = 0) -> None:
        super().__init__(reason)
        self.status = status  # of an unsealed answer, and so only the gateway's word


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Gives aiohttp's failures the type and the words that those of a connection have."""
    try:
        yield
    except TimeoutError:
        raise
    except aiohttp.ClientConnectorError as error:
        cause = error.__cause__
        if isinstance(cause, ssl.SSLError):  # whose errno is not the system's
            reason = getattr(cause, "verify_message", None) or cause.reason
            raise ConnectionError(f"TLS failed: {reason}") from error
        raise ConnectionError(describe(cause or error)) from error
    except aiohttp.ClientError as error:
        raise ConnectionError(CLOSED_EARLY) from error


class _Opened(msgspec.Struct):
    session_id: str
    enc_pub: str
    expires_at: int
    encauth_reject: str | None = None


@dataclass(slots=True)
class Session:
    id: str
    channel: Channel
    idle_seconds: float
    used_at: float = field(default_factory=time.time)
    unanswered: set[int] = field(default_factory=set)  # counters
    ended: bool = False

    @property
    def usable(self) -> bool:
        """A request that others overtake by more than the window would be refused as a replay."""
        counter = self.channel.next_counter
        crowded = counter - min(self.unanswered, default=counter) >= sealed.WINDOW
        fresh = 0 <= time.time() - self.used_at < self.idle_seconds
        return fresh and not (self.ended or crowded) and counter < _REQUESTS_A_SESSION


class Gateway:
    def __init__(
        self, origin: Origin, tls: ssl.SSLContext, max_connections: int, pin: bytes, voucher: object
    ) -> None:
        self._base = f"https://{origin}"
        self._tls = tls
        self._max_connections = max_connections
        self._connections: aiohttp.ClientSession | None = None
        self._closed = False
        self._pin = pin
        self._voucher = voucher
        self._session: Session | None = None
        self._opening = asyncio.Lock()

    async def close(self) -> None:
        self._closed = True
        if self._connections:
            await self._connections.close()

    def _http(self) -> aiohttp.ClientSession:
        if self._connections is None:  # aiohttp wants to be made on the loop that will run it
            self._connections = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=self._tls, limit=self._max_connections),
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._connections

    async def session(self) -> Session:
        async with self._opening:
            if self._closed:
                raise ConnectionFailed("the client is closed")
            if self._session is None or not self._session.usable:
                self._session = await self._bootstrap()
            return self._session

    async def _bootstrap(self) -> Session:
        # A new key each time, or a gateway that repeated a session id would repeat our nonces.
        ours = new_key()
        ask = {"sdk_pub": b64u(sealed.point_of(ours.public_key()))}
        try:
            with _as_os_errors():
                async with self._http().post(
                    self._base + sealed.BOOTSTRAP_PATH,
                    json=ask | ({"encauth": self._voucher} if self._voucher else {}),
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(BOOTSTRAP_SECONDS),
                ) as answer:
                    if answer.status != 200:
                        raise Unproven(f"it answered {answer.status}")
                    body = await read_all(answer.content.readany, _BOOTSTRAP_BYTES)
            opened = msgspec.json.decode(body, type=_Opened)
            keys = SessionKeys.agree(ours, sealed.key_at(self._pin), from_b64u(opened.session_id))
            if not keys.usable:
                raise Unproven("its session id is not safe to use")
        except (OSError, ValueError, RecursionError) as error:
            message = f"cannot open a sealed session with {self._base}: {describe(error)}"
            raise ConnectionFailed(message) from error
        if opened.enc_pub != b64u(self._pin):
            raise SessionKeyChanged(
                f"{self._base} does not offer the pinned session key: the app, its prices or the"
                " manager's process has changed, or the gateway is lying; run `tollhouse attest`"
            )
        if opened.encauth_reject:
            raise ConnectionFailed(f"the voucher was refused: {opened.encauth_reject[:32]!r}")
        left = min(opened.expires_at, 2**53) - int(time.time())  # by another clock, so only a hint
        idle = min(_IDLE_SECONDS, left * 2 / 3) if left > 0 else _IDLE_SECONDS
        channel = Channel(keys, range(_REQUESTS_A_SESSION), server=False)
        return Session(opened.session_id, channel, idle)

    async def send(
        self,
        session: Session,
        method: str,
        target: str,
        head: RequestHead,
        body: bytes,
        timeout: float,
    ) -> "SealedAnswer":
        """Raises OSError, after which the enclave may or may not have the request."""
        target = sealed.marked(target)
        context = sealed.context_of(method, target, session.id)
        counter, sent_at = session.channel.next_counter, time.time()
        envelope = session.channel.seal(sealed.with_head(head, body), context)
        headers = {
            "Authorization": f"{sealed.SCHEME} {session.id}",
            "Content-Type": sealed.SINGLE_TYPE,
        }
        if method == "GET":
            headers["X-Privasys-Sealed"], envelope = b64u(envelope), b""
        limits = aiohttp.ClientTimeout(sock_connect=BOOTSTRAP_SECONDS, sock_read=timeout)
        session.unanswered.add(counter)
        try:
            with _as_os_errors():
                outer = await self._http().request(
                    method,
                    URL(self._base + target, encoded=True),
                    headers=headers,
                    data=envelope or None,
                    allow_redirects=False,
                    timeout=limits,
                )
        finally:
            session.unanswered.discard(counter)
        answer = SealedAnswer(outer, session.channel, context, head.id)
        try:
            with _as_os_errors():
                await answer.read_head()
        except BaseException:
            session.ended = True
            answer.close()
            raise
        session.used_at = sent_at
        return answer


class SealedAnswer:
    """Gives only what the enclave sealed for this very request, in order and to its true end."""

    status: int
    headers: CIMultiDict[str]

    def __init__(
        self, outer: aiohttp.ClientResponse, channel: Channel, context: bytes, request_id: str
    ) -> None:
        self.trailers: CIMultiDict[str] = CIMultiDict()
        self._outer = outer
        self._channel = channel
        self._context = context
        self._id = request_id
        self._raw_id = from_b64u(request_id)
        self._frames = 0
        self._rest: bytes | None = None  # None while frames are still to come

    async def read_head(self) -> None:
        outer = self._outer
        try:
            if outer.content_type == sealed.SINGLE_TYPE:
                envelope = await read_all(outer.content.readany, sealed.MAX_ENVELOPE_BYTES)
                text, self._rest = sealed.split_head(self._open(envelope))
            elif outer.content_type == sealed.STREAM_TYPE:
                text = await self._frame(sealed.HEAD)
            else:
                raise Unproven(f"an unsealed {outer.status} came instead", outer.status)
            head = msgspec.json.decode(text, type=ResponseHead)
        except (SealError, ValueError) as error:
            raise Unproven(f"the sealed answer is malformed: {error}") from None
        if head.id != self._id:
            raise Unproven("the answer to another request came instead")
        self.status = head.status
        self.headers = CIMultiDict(
            (name, value.encode("latin-1").decode(errors="surrogateescape"))
            for name, value in head.headers.items()
        )

    async def read(self) -> bytes:
        while self._rest is None:
            with _as_os_errors():
                if piece := await self._frame(sealed.DATA, sealed.END):
                    return piece
        piece, self._rest = self._rest, b""
        return piece

    def close(self) -> None:
        self._outer.release()

    async def _frame(self, *kinds: int) -> bytes:
        content = self._outer.content
        try:
            (length,) = sealed.LENGTH.unpack(await content.readexactly(sealed.LENGTH.size))
            if not 0 < length <= sealed.MAX_ENVELOPE_BYTES:
                raise EOFError
            plaintext = self._open(await content.readexactly(length))
        except EOFError:
            raise Unproven("the stream was cut before its sealed end") from None
        for kind in kinds:
            if plaintext.startswith(sealed.FRAME.pack(self._raw_id, self._frames, kind)):
                self._frames += 1
                payload = plaintext[sealed.FRAME.size :]
                if kind != sealed.END:
                    return payload
                self._take_trailers(payload)
                self._rest = b""
                return b""
        raise Unproven("a frame is missing, out of order or from another answer")

    def _take_trailers(self, text: bytes) -> None:
        try:
            self.trailers.update(msgspec.json.decode(text or b"{}", type=dict[str, str]))
        except ValueError as error:
            raise Unproven(f"the sealed answer's end is malformed: {error}") from None

    def _open(self, envelope: bytes) -> bytes:
        try:
            return self._channel.open(*sealed.read_envelope(envelope), self._context)
        except SealError as error:
            raise Unproven(f"the answer's seal is broken: {error}") from None
