"""Callers who take more than their share."""

import contextlib
import threading

from tests.support.manager import MANIFEST, encode_request, eventually


@contextlib.contextmanager
def unfinished(manager, request, count):
    """Sends that request, but for its last byte, many times. Gives those still unanswered."""
    with contextlib.ExitStack() as stack:
        socks = [stack.enter_context(manager.connect()) for _ in range(count)]
        for sock in socks:
            with contextlib.suppress(OSError):
                sock.sendall(request[:-1])
        eventually(manager.has_read_everything)
        yield lambda: [sock for sock in socks if _is_unanswered(sock)]


def _is_unanswered(sock):
    sock.settimeout(0.02)
    try:
        sock.recv(1)
    except OSError as error:
        return isinstance(error, TimeoutError)
    return False


def abandon(manager, headers, host="localhost"):
    """Leaves a call once the app has it."""
    before = len(manager.app.requests)
    with manager.connect(host) as sock:
        sock.sendall(encode_request("POST", "/browse?slow", headers, b"{}", host))
        eventually(lambda: len(manager.app.requests) > before)


def slow_when_asked(manager, size=2):
    """Makes the app hold back its answers to `?slow` until the event that it returns is set."""
    go_on = threading.Event()

    def script(seen):
        if seen.target.endswith("?slow"):
            go_on.wait(60)
            seen.answer(body=bytes(size))
        else:
            seen.answer()

    manager.app.script = script
    return go_on


def with_other_app(deploy, **options):
    """A manager whose second app, at other.test, is served by the same scripted one."""
    manager = deploy(start=False, **options)
    manager.config["apps"].append(manager.entry(MANIFEST, "other", "other.test"))
    return manager.start()
