"""What a person does on the page."""

import contextlib
import json
import re

from playwright.sync_api import expect

from tests.support.manager import eventually

READING_MS = 1000


def schema(required=(), **properties):
    return {"inputSchema": {"type": "object", "properties": properties, "required": list(required)}}


@contextlib.contextmanager
def watched(context):
    """Any script error, blocked load, alert or request to elsewhere fails the test."""
    trouble, requested = [], []
    context.on("weberror", lambda error: trouble.append(error.error))
    context.on("console", lambda line: "Policy" in line.text and trouble.append(line.text))
    context.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    context.on("request", lambda request: requested.append(request.url))
    with contextlib.closing(context):
        yield context
    assert not trouble
    assert all(re.match(r"(blob:)?http://127\.0\.0\.1:", url) for url in requested)


def visit(context, link, size=None):
    page = context.new_page()
    if size:
        page.set_viewport_size({"width": size[0], "height": size[1]})
    page.goto(link)
    expect(page.locator("#totals strong")).to_be_visible()
    return page


def button(within, name):
    return within.get_by_role("button", name=name)


def field(page, name):
    """By the name that begins its label."""
    return page.get_by_label(re.compile(rf"^{re.escape(name)} (?!\d)")).and_(
        page.locator("input, select, textarea")
    )


def choose(page, name):
    page.locator("#tools").get_by_text(name, exact=True).click()


def latest(page, action):
    """The card of the call that `action` places."""
    with page.expect_response("**/api/calls") as placed:
        action()
    return page.locator(f"#call-{placed.value.json()}")


def call_for_free(page):
    return latest(page, button(page, "Call for free").click)


def read_the_dialog(page):
    page.get_by_role("dialog").wait_for()
    page.clock.fast_forward(READING_MS)


def pay(page):
    read_the_dialog(page)
    return latest(page, page.locator("#pay").click)


def buy(page):
    button(page, "Call for").click()
    return pay(page)


def sent(manager, page):
    """The arguments with which the chosen free tool is called."""
    manager.app.requests.clear()
    call_for_free(page)
    return json.loads(eventually(lambda: manager.app.requests)[0].body)


def spent(page):
    return int(re.sub(r"\D", "", page.locator("#totals strong").inner_text()))


def expect_spent(page, credits):
    expect(page.locator("#totals strong")).to_have_text(f"{credits:,} credits")
    expect(page.locator("#totals .pill")).to_have_count(0)


def saved(page, within, name):
    with page.expect_download() as download:
        button(within, name).click()
    return download.value
