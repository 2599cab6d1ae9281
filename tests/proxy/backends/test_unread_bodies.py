"""A body that an app leaves unread runs no request, and mixes up no calls."""

import contextlib
import http.server
import random
import threading

import pytest

from tests.support.manager import encode_request, eventually, read_response
from tollhouse.proxy.backends.http.bodies import may_begin_with_request, may_hold_request
from tollhouse.proxy.backends.http.idle import IdleConnections

HIDDEN = encode_request("POST", "/browse?stranger")


class Handler(http.server.BaseHTTPRequestHandler):
    """Only /browse reads its whole body."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        if self.path.startswith("/browse"):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
        elif self.path == "/free?sniffs":
            self.rfile.read(2)
        self.server.ran.append(self.path)
        self.send_response(200)
        if self.path == "/free?stays":
            self.send_header("Connection", "keep-alive")  # which overrules the request's close
        self.send_header("Content-Length", len(self.path))
        self.end_headers()
        self.wfile.write(self.path.encode())

    do_GET = do_POST

    def handle(self):
        self.server.serving.add(self)
        with contextlib.suppress(OSError):
            super().handle()
        self.server.serving.remove(self)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def stock_app():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.ran, server.serving = [], set()
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def manager_options(stock_app):
    return {"load": {"upstream": f"http://127.0.0.1:{stock_app.server_port}"}}


@pytest.fixture
def app(stock_app):
    stock_app.ran.clear()
    return stock_app


def all_that_ran(app):
    eventually(lambda: not app.serving)
    return app.ran


@pytest.mark.parametrize(
    ("target", "body"),
    [
        ("/free", HIDDEN),
        ("/free", b"POST /browse?stranger HTTP/1.1"),
        ("/free", b"POST /browse?stranger HTTP/1.1\r\nX: "),
        ("/free", b"\x85POST\xa0/browse?stranger\x1cHTTP/1.1\n\n"),
        ("/free", b"GET /browse?stranger"),
        ("/free", HIDDEN + bytes(100_000)),
        ("/free?sniffs", b"{}" + HIDDEN),
        ("/free?stays", HIDDEN),
        ("/free?stays", HIDDEN + bytes(100_000)),
    ],
    ids=range(9),
)
def test_a_request_hidden_in_a_body_never_runs(manager, app, target, body):
    assert manager.request("POST", target, body=body).body == target.encode()
    assert manager.pay("/browse?payer").body == b"/browse?payer"
    assert all_that_ran(app) == [target, "/browse?payer"]
    assert len(manager.fees()) == 1


@pytest.mark.parametrize("framing", [{"Expect": "100-continue"}, {}])
def test_nor_does_one_that_follows_its_head(manager, app, framing):
    with manager.connect() as sock:
        sock.sendall(encode_request("POST", "/free", {"Content-Length": len(HIDDEN), **framing}))
        for byte in HIDDEN:
            sock.sendall(bytes([byte]))
        assert read_response(sock).body == b"/free"
    assert all_that_ran(app) == ["/free"]


def test_an_unread_json_body_spoils_nobodys_call(manager, app):
    with manager.connect() as sock:
        for number in range(6):
            sock.sendall(encode_request("POST", "/free", body=b'{"a": 1}'))
            assert read_response(sock).body == b"/free"
            target = f"/browse?{number}"
            if number % 2:
                assert manager.pay(target).body == target.encode()
            else:
                sock.sendall(encode_request("POST", target, manager.approval(), b"{}"))
                assert read_response(sock).body == target.encode()


@pytest.mark.parametrize("blank", [b"\r\n", b" ", b"\n{}"])
def test_nor_does_it_after_a_strangers_blank_body(deploy, manager_options, app, blank):
    manager = deploy(**manager_options)
    manager.request("POST", "/free", body=blank)
    all_that_ran(app)
    for _ in range(3):
        manager.request("POST", "/free", manager.approval(), b'{"a": 1}')
        assert manager.pay().body == b"/browse"


def test_a_connection_that_carried_a_body_serves_only_that_caller(deploy):
    manager = deploy()
    with manager.connect() as one, manager.connect() as other:
        for _ in range(20):
            for name, sock in (("one", one), ("other", other)):
                sock.sendall(encode_request("POST", f"/free?{name}", body=b"{}"))
                read_response(sock)
            manager.pay("/browse?payer")
    callers = {}
    for seen in manager.app.requests:
        callers.setdefault(id(seen.sock), set()).add(seen.target)
    assert all(len(targets) == 1 for targets in callers.values())
    assert manager.app.connections < 30


def test_a_gateways_callers_share_no_connection_that_carried_a_body(deploy):
    public = {"surfaces": {"public": [{"method": "POST", "path": "/hook"}]}}
    manager = deploy(manifest={"tools": [], **public})
    request = encode_request("POST", "/hook", {"X-Privasys-Edge": "terminate"}, b"{}")
    with manager.connect() as gateway:
        for _ in range(8):
            gateway.sendall(request)
            assert read_response(gateway).status == 200
    assert manager.app.connections == 8


@pytest.mark.parametrize(
    ("body", "holds", "begins"),
    [
        (b'{"url": "https://example.com/a", "n": 1}', False, False),
        (b"a=1&b=%2F", False, False),
        (b"Plain words.\nAnd more", False, False),
        (b'{"text": "POST /browse HTTP/1.1"}', True, False),
        (b"First line\nPOST /browse HTTP/1.1\r\n", True, False),
        (b"\r\npost\thttp://a/browse", True, True),
        (b"POST %2Fbrowse", True, True),
        (b"GET browse", True, True),
    ],
)
def test_what_could_be_read_as_a_request(body, holds, begins):
    assert (may_hold_request(body), may_begin_with_request(body, whole=True)) == (holds, begins)


def test_no_start_of_a_request_passes_for_harmless():
    for end in range(1, len(HIDDEN)):
        assert may_begin_with_request(HIDDEN[:end], whole=False)


@pytest.mark.parametrize("seed", range(5))
def test_an_idle_connection_goes_only_to_those_who_may_use_it(seed):
    chance, idle, owners = random.Random(seed), IdleConnections(), {}
    for number in range(2000):
        sender, payer = chance.choice((None, 1, 2, 3)), chance.choice((None, "a", "b"))
        roll = chance.random()
        if roll < 0.1:
            idle.add_for_anyone(number)
            owners[number] = None
        elif roll < 0.45:
            idle.add_for(number, sender, payer)
            owners[number] = sender, payer
        elif roll < 0.55 and owners:
            closed = chance.choice(list(owners))
            idle.remove(closed)
            del owners[closed]
        elif (taken := idle.take(sender, payer)) is None:
            assert not any(each is None or (payer and each[1] == payer) for each in owners.values())
        elif (owner := owners.pop(taken)) is not None:
            assert (sender and owner[0] == sender) or (payer and owner[1] == payer)


def test_a_relays_many_payers_keep_its_connection_to_the_app(deploy):
    manager = deploy()
    with manager.connect() as relay:
        for number in range(30):
            approval = manager.approval(subject=f"payer-{number}")
            relay.sendall(encode_request("POST", "/browse", approval, b"{}"))
            assert read_response(relay).status == 200
    assert manager.app.connections < 15
