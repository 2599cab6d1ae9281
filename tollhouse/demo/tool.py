"""The example tool: it sums up a text, redacts it or counts its words.

It knows nothing of prices or payers, and needs only the standard library.
"""

import json
import os
import re
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

MAX_BODY_BYTES = 1024 * 1024
COMMON_WORDS = frozenset(
    "a an and are as at be but by for from has have he if in is it its not of on or she"
    " so that the their then they this to was we were which who will with you".split()
)
# Each repeat is bounded, so that no text takes quadratic time.
CONTACT = re.compile(r"[\w.+-]{1,64}@[\w.-]{0,253}\w|\+?\d[\d ()-]{7,18}\d")


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def sentences(text: str) -> list[str]:
    return [found for found in re.split(r"(?<=[.!?])\s+", text.strip()) if words(found)]


def summarise(text: str, arguments: dict[str, Any]) -> dict[str, object]:
    wanted = arguments.get("sentences", 1)
    if type(wanted) is not int or wanted < 1:
        raise ValueError("sentences must be a whole number above 0")
    weights = Counter(word for word in words(text) if word not in COMMON_WORDS)
    found = sentences(text)
    scores = [sum(weights[word] for word in words(s)) / len(words(s)) ** 0.5 for s in found]
    best = sorted(range(len(found)), key=lambda index: -scores[index])[:wanted]
    return {
        "summary": " ".join(found[index] for index in sorted(best)),
        "keywords": [word for word, _ in weights.most_common(5)],
    }


def count(text: str, _arguments: dict[str, Any]) -> dict[str, object]:
    return {"words": len(words(text)), "sentences": len(sentences(text))}


def redact(text: str, _arguments: dict[str, Any]) -> dict[str, object]:
    return {"text": CONTACT.sub("[hidden]", text), "usage": {"words": len(text.split())}}


TOOLS = {"/summarise": summarise, "/redact": redact, "/count": count}
NOT_FOUND: dict[str, object] = {"error": f"POST to one of {', '.join(TOOLS)}"}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        if self.path == "/healthz":
            self._answer(200, {"status": "ok"})
        else:
            self._answer(404, NOT_FOUND)

    def do_POST(self) -> None:
        tool = TOOLS.get(self.path)
        length = int(self.headers.get("Content-Length", 0))
        if tool is None:
            self._answer(404, NOT_FOUND)
        elif not 0 < length <= MAX_BODY_BYTES:
            self._answer(400, {"error": "send up to 1 MiB of JSON, with a Content-Length"})
        else:
            try:
                arguments = json.loads(self.rfile.read(length))
                text = arguments.get("text") if isinstance(arguments, dict) else None
                if not isinstance(text, str) or not words(text):
                    raise ValueError("text must hold at least one word")
                self._answer(200, tool(text, arguments))
            except (ValueError, RecursionError) as error:
                self._answer(400, {"error": str(error)})

    def _answer(self, status: int, document: dict[str, object]) -> None:
        body = json.dumps(document).encode() + b"\n"
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if status != 200:
            self.send_header("Connection", "close")  # the request's body may be unread
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are confidential."""


if __name__ == "__main__":
    ThreadingHTTPServer(("", int(os.environ["PORT"])), Handler).serve_forever()
