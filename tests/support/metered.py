"""A price by the token, and an app that answers as a model's server does."""

import json

from tests.support.manager import tool
from tollhouse.manifest.document import read_document

RULE = {
    "credits": 100,
    "max": 50_000,
    "meters": [
        {"unit": "input_tokens", "from": "/usage/prompt_tokens", "credits": 150, "per": 1000},
        {"unit": "output_tokens", "from": "/usage/completion_tokens", "credits": 600, "per": 1000},
    ],
    "at_least": [{"unit": "events", "credits": 500, "per": 1000}],
    "failed_if": "/error",
}
CHAT = tool("chat", price=RULE)
REPORT = {"usage": {"prompt_tokens": 1000, "completion_tokens": 2000}}
FEE = 100 + 150 + 1200  # of that report
JSON = (b"Content-Type", b"application/json")


def price_of(rule):
    return read_document({"tools": [tool("t", price=rule)]}).tools[0].price


def counts(events):
    return {"input_tokens": 1000, "output_tokens": 2000, "events": events}


def event(document):
    return b"data: %b\n\n" % json.dumps(document).encode()


TOKEN = event({"choices": [{"delta": {"content": "a"}}], "usage": None})


def answering(document=REPORT):
    return lambda seen: seen.answer(body=json.dumps(document).encode(), headers=[JSON])


def streaming(go_on, tokens=10, last=REPORT):
    """It sends `last` only once `go_on` is set, so the answer is never whole at once."""

    def script(seen):
        seen.start_stream()
        seen.chunk(TOKEN * tokens)
        go_on.wait(30)
        seen.chunk(event(last))
        seen.chunk(b"")

    return script


def breaking(go_on):
    def script(seen):
        seen.start_stream()
        seen.chunk(event(REPORT))
        go_on.wait(30)
        seen.close()

    return script


def stalling(tokens=10):
    def script(seen):
        seen.start_stream()
        seen.chunk(TOKEN * tokens)
        seen.wait_for_hang_up()

    return script
