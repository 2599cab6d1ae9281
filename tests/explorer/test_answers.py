"""Whatever a tool answers is readable, and in view."""

import base64
import io
import json
import threading
import wave

import pytest
from playwright.sync_api import expect

from tests.explorer.driving import call_for_free, saved, schema, visit
from tests.support.manager import tool
from tests.support.metered import event

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501
GREETING = "Grüße aus Köln 🦉"
WORDS = ["Grüße ", "aus ", "Köln 🦉"]


@pytest.fixture(scope="module")
def manager_options():
    fields = {f"field{number}": {"type": "string"} for number in range(8)}
    return {"manifest": {"tools": [tool("free") | schema(**fields)]}}


@pytest.fixture
def answered(manager, page):
    def answered(body, media="application/json", status=200):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = [(b"Content-Type", media.encode())]
        manager.app.script = lambda seen: seen.answer(status, body, headers)
        return call_for_free(page)

    return answered


def one_second_of_sound():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16_000))
    return file.getvalue()


def test_text_is_readable_and_no_number_is_rounded(answered):
    answer = answered({"text": GREETING, "path": "C:\\u00fc", "id": 2**64 + 1}).locator(".answer")
    expect(answer).to_have_text(
        f'{{ "text": "{GREETING}", "path": "C:\\\\u00fc", "id": {2**64 + 1} }}'
    )
    expect(answered(b"K\xf6ln", "text/plain; charset=ISO-8859-1")).to_contain_text("Köln")
    expect(answered(event({"said": GREETING}), "text/event-stream")).to_contain_text(GREETING)


def test_json_of_very_many_parts_is_left_as_it_came(answered):
    call = answered(dense := b"[%b0]" % (b"0," * 20_000))
    expect(call.get_by_role("button", name="Save answer")).to_be_visible()
    assert call.locator(".answer").text_content() == dense.decode()


def test_a_pdf_is_described_and_saved_as_one(page, answered):
    pdf = b"%PDF-1.7\n" + bytes(range(256)) * 8
    call = answered(pdf, "application/pdf")
    expect(call).to_contain_text("application/pdf, 2 KiB")
    expect(call.locator(".answer")).to_be_hidden()
    download = saved(page, call, "Save answer")
    assert (download.suggested_filename, download.path().read_bytes()) == ("answer.pdf", pdf)


def test_an_error_with_no_body_says_so(answered):
    call = answered(b"", status=503)
    expect(call.get_by_role("alert")).to_contain_text("503 Service Unavailable, and gave no reason")


def test_pictures_and_sounds_are_shown_alone_or_inside_json(answered):
    sound = one_second_of_sound()
    for call in (
        answered(base64.b64decode(PIXEL), "image/png"),
        answered({"data": [{"b64_json": PIXEL}]}),
        answered({"thumbnail": f"data:image/png;base64,{PIXEL}"}),
    ):
        expect(call.locator("img")).to_have_js_property("naturalWidth", 1)
    block = {"type": "audio", "mimeType": "audio/wav", "data": base64.b64encode(sound).decode()}
    for call in (answered(sound, "audio/wav"), answered({"content": [block]})):
        expect(call.locator("audio")).to_have_js_property("duration", 1)
    drawing = answered(b"<svg onload='alert(1)'/>", "image/svg+xml")
    expect(drawing.locator(".answer")).to_have_text("<svg onload='alert(1)'/>")


def test_a_chat_is_shown_as_its_text(answered):
    def lines(word):
        return json.dumps({"message": {"role": "assistant", "content": word}}).encode() + b"\n"

    for media, written in [
        ("text/event-stream", lambda word: event({"choices": [{"delta": {"content": word}}]})),
        ("text/event-stream", lambda word: b"event: x\r\n" + event({"delta": {"text": word}})),
        ("text/event-stream", lambda w: event({"type": "response.output_text.delta", "delta": w})),
        ("application/x-ndjson", lines),
    ]:
        call = answered(b"".join(map(written, WORDS)), media)
        expect(call.locator(".prose")).to_have_text(GREETING)
    call = answered({"choices": [{"message": {"content": GREETING}}]})
    expect(call.locator(".prose")).to_have_text(GREETING)
    call.get_by_text("As sent").click()
    expect(call.get_by_text('"choices"')).to_be_visible()


@pytest.mark.parametrize("size", [(800, 600), (390, 700)], ids=str)
def test_a_long_stream_is_followed_in_a_small_window(manager, context, link, size):
    shown, lines = threading.Event(), "".join(f"line {number}\n" for number in range(300))

    def script(seen):
        seen.start_stream(b"text/plain")
        seen.chunk(lines.encode() + b"caf\xc3")
        shown.wait(30)
        seen.chunk(b"\xa9" + b"x" * 300_000)
        seen.chunk(b"")

    manager.app.script = script
    page = visit(context, link, size)
    call = call_for_free(page)
    answer = call.locator(".answer")
    expect(answer).to_contain_text("line 299 caf")
    expect(answer).to_be_in_viewport(ratio=0.99)
    top, overflow = answer.evaluate("n => [n.scrollTop, n.scrollHeight - n.clientHeight]")
    assert top > max(0, overflow - 2)
    shown.set()
    expect(call).to_contain_text("Save it to see the rest")
    assert saved(page, call, "Save answer").path().read_text() == f"{lines}café" + "x" * 300_000
    assert page.evaluate("document.documentElement.scrollWidth") <= size[0]
