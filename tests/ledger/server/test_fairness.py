"""One caller cannot stop the others, or the billing role."""

import contextlib
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.ledger.server.served import refusal
from tests.support.manager import eventually


@pytest.fixture
def connect():
    with contextlib.ExitStack() as stack:

        def connect(served, text=""):
            connection = stack.enter_context(socket.create_connection(served.address, 30))
            connection.sendall(text.encode())
            return connection

        yield connect


@pytest.fixture
def stall(monkeypatch):
    """Makes a method of the ledger wait, for accounts named "hog…", until the event is set."""
    released, started = threading.Event(), []

    def stall(served, name):
        real = getattr(served.ledger, name)

        def waiting(account, *arguments, **options):
            if account.startswith("hog"):
                started.append(account)
                released.wait(60)
            return real(account, *arguments, **options)

        monkeypatch.setattr(served.ledger, name, waiting)
        return released, started

    yield stall
    released.set()


def head(served, subject, line="GET /v1/account", more=""):
    token = served.issuer.token(subject)
    return f"{line} HTTP/1.1\r\nHost: ledger\r\nAuthorization: Bearer {token}\r\n{more}\r\n"


def answered(connections):
    return select.select(connections, [], [], 0)[0]


def others_are_served(served):
    assert served.bill("/v1/topups", "pay_1", account="ada", credits=5).is_success
    assert served.get("ada")["balance"] == 5 and served.make_key("ada", cap=1)


def test_slow_reports_take_one_thread_even_if_their_caller_hangs_up(serve, stall, connect):
    served = serve(requests_per_caller=6)
    _, started = stall(served, "summary")
    waiting = [connect(served, head(served, "hog")) for _ in range(10)]
    eventually(lambda: len(answered(waiting)) == 4)
    assert refusal(served.ask("hog", "GET", "/api-keys")) == (429, "too_many_requests")
    others_are_served(served)
    for each in waiting:
        each.close()
    for _ in range(6):
        connect(served, head(served, "hog")).close()
    others_are_served(served)
    assert started == ["hog"]


def test_a_crowd_that_fills_every_reading_thread_delays_no_payment(serve, stall, connect):
    served = serve()
    _, started = stall(served, "summary")
    for number in range(8):
        connect(served, head(served, f"hog{number}"))
    eventually(lambda: len(started) == 4)
    assert served.bill("/v1/topups", "pay_1", account="ada", credits=5).json()["balance"] == 5


def test_downloads_share_one_thread_and_delay_no_other_report(serve, stall, connect):
    served = serve(request_seconds=20)
    _, started = stall(served, "statement_csv")
    for number in range(4):
        connect(served, head(served, f"hog{number}", "GET /v1/account/statement.csv"))
    eventually(lambda: started)
    others_are_served(served)
    assert len(started) == 1


def test_a_report_lets_the_payment_in_progress_finish(serve, stall, connect, monkeypatch):
    monkeypatch.setattr("tollhouse.ledger.server.lanes.GIVE_WAY_SECONDS", 60)
    served = serve()
    released, started = stall(served, "topup")
    with ThreadPoolExecutor() as pool:
        pool.submit(served.bill, "/v1/topups", "pay_1", account="hog", credits=5)
        eventually(lambda: started)
        reading = connect(served, head(served, "hog"))
        served.make_key("owner", cap=1)
        released.set()
    assert b'"balance":5,' in next(line for line in reading.makefile("rb") if b"{" in line)


def test_unread_answers_count_as_requests_in_progress(serve, connect):
    served = serve(requests_per_caller=2)
    served.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    served.charge("hog", *[1] * 1000, function="t" * 1000)
    asking = head(served, "hog", "GET /v1/account/statement?limit=1000")
    unread = [connect(served, asking) for _ in range(2)]
    eventually(lambda: len(answered(unread)) == 2)
    assert refusal(served.ask("hog", "GET", "")) == (429, "too_many_requests")
    others_are_served(served)
    for each in unread:
        each.close()
    eventually(lambda: served.ask("hog", "GET", "").is_success)


def test_a_flood_of_connections_loses_its_own_and_no_request_in_progress(serve, stall, connect):
    served = serve(connections=10)
    released, started = stall(served, "summary")
    patient = connect(served, head(served, "hog"))
    eventually(lambda: started)
    flood = [connect(served, "GET /v1/acc") for _ in range(40)]
    eventually(lambda: len(answered(flood)) == 31)
    assert not answered(flood[31:])
    released.set()
    assert patient.recv(12) == b"HTTP/1.1 200"
    others_are_served(served)


def test_whoever_dawdles_is_cut(serve, stall, connect):
    served = serve(idle_seconds=1, request_seconds=0.3)
    stall(served, "summary")
    posting = head(served, "ada", "POST /v1/account/api-keys", "Content-Length: 9\r\n")
    no_body, no_work = connect(served, posting), connect(served, head(served, "hog"))
    silent = [connect(served), connect(served, "GET / HT")]
    assert (no_body.recv(12), no_work.recv(12)) == (b"HTTP/1.1 408", b"HTTP/1.1 503")
    eventually(lambda: len(answered(silent)) == 2)


def test_broken_http_is_refused_and_not_logged(serve, connect, caplog):
    served = serve()
    posting = head(served, "ada", "POST /v1/account/api-keys", "Transfer-Encoding: chunked\r\n")
    for text in (head(served, "ada", more="A b\r\n"), head(served, "a" * 9000), posting + "z\r\n"):
        assert connect(served, text).recv(12)[-3:] == b"400"
    for line in ("GET /v1/account?%ff=1", "DELETE /v1/account/api-keys/%00%ff", "GET /\xe9"):
        assert connect(served, head(served, "owner", line)).recv(12)[-3:] in (b"400", b"404")
    assert caplog.text == ""


def test_a_shutdown_finishes_the_payment_in_progress(serve, stall):
    served = serve()
    released, started = stall(served, "topup")
    with ThreadPoolExecutor() as pool:
        paying = pool.submit(served.bill, "/v1/topups", "pay_1", account="hog", credits=5)
        eventually(lambda: started)
        served.stop.set()
        eventually(lambda: served.listener.fileno() == -1)
        released.set()
        assert paying.result().json()["balance"] == 5
