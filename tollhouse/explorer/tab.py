"""What one tab has yet to be told. Nothing is queued, so a tab that falls behind costs nothing."""

from collections.abc import Iterator

from tollhouse.explorer.call import Call
from tollhouse.explorer.listing import Document
from tollhouse.explorer.session import Session


class Tab:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._told: dict[str, Document] = {}
        self._calls: dict[int, Document] = {}
        self._lengths: dict[int, tuple[int, int, int]] = {}  # an answer's serial, text and prose

    def news(self) -> Iterator[Document]:
        session = self._session
        calls = dict(session.calls)
        for kind, document in (
            ("app", session.watch.document | {"has_token": session.has_token}),
            ("totals", session.totals()),
            ("kept", {"ids": list(calls)}),
        ):
            if self._told.get(kind) != document:
                self._told[kind] = document
                yield {"kind": kind, **document}
        for number in self._calls.keys() - calls.keys():
            del self._calls[number]
            self._lengths.pop(number, None)
        for number, call in calls.items():
            if self._calls.get(number) != (document := call.document()):
                self._calls[number] = document
                yield {"kind": "call", **document, "more": self._more_of(call)}

    def _more_of(self, call: Call) -> Document | None:
        """The text that is new, and where it begins."""
        if (answer := call.answer) is None:
            return None
        serial, text, prose = self._lengths.get(call.id, (0, 0, 0))
        if serial != answer.serial:
            text = prose = 0
        self._lengths[call.id] = answer.serial, len(answer.text), len(answer.prose)
        return {"text": (text, answer.text[text:]), "prose": (prose, answer.prose[prose:])}
