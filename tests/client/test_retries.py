"""The client against a stand-in server that fails as told."""

import http.server
import json
import threading
import time
from email.utils import formatdate

import pytest

from nemotron_h_vl.client.openai import Client
from nemotron_h_vl.client.retries import ServerDownError


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(self.server.models_status, {"data": [{"id": "tiny"}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts += 1
        step = self.server.script.pop(0) if self.server.script else 200
        if step == "hang up":
            return
        if step == "stall":
            self.rfile.read(1)  # until the client hangs up
        elif step == "half":
            self.reply(200, {"ok": True}, missing=5)
        elif isinstance(step, tuple):
            self.reply(step[0], {}, retry_after=step[1])
        else:
            self.reply(step, {"ok": step == 200})

    def reply(self, status, content, missing=0, retry_after=None):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) + missing))
        if retry_after:
            self.send_header("Retry-After", retry_after)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def flaky(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.url = f"http://127.0.0.1:{httpd.server_port}"
        httpd.script = []
        httpd.posts = 0
        httpd.models_status = 200
        httpd.waits = []
        monkeypatch.setattr(time, "sleep", httpd.waits.append)
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.shutdown()


def test_what_may_pass_is_retried_with_waits_that_double(flaky):
    flaky.script = [429, 500, "hang up", 503, "half", 502]
    assert Client(flaky.url, None, 5).complete({}) == {"ok": True}
    assert flaky.waits == pytest.approx([1, 2, 4, 8, 16, 32], rel=0.25)


def test_retry_after_is_followed_as_seconds_or_as_a_date(flaky):
    flaky.script = [(429, "17"), (503, formatdate(time.time() + 300, usegmt=True)), (429, "soon"), (429, "99999")]
    Client(flaky.url, None, 5).complete({})
    assert flaky.waits == [17, pytest.approx(300, abs=60), pytest.approx(4, rel=0.25), 600]


@pytest.mark.parametrize(("step", "message"), [(400, "answered 400"), ("stall", "no answer in 0.05 seconds")])
def test_a_refusal_and_a_timeout_are_not_retried(flaky, step, message):
    flaky.script = [step]
    with pytest.raises(OSError, match=message):
        Client(flaky.url, "tiny", 0.05 if step == "stall" else 5).complete({})
    assert flaky.waits == []


def test_requests_that_fail_between_good_ones_do_not_stop_the_rest(flaky):
    client = Client(flaky.url, None, 5, retries=1)
    for _ in range(6):
        flaky.script = [500, 500]
        with pytest.raises(OSError, match="answered 500") as failure:
            client.complete({})
        assert not isinstance(failure.value, ServerDownError)
        assert client.complete({}) == {"ok": True}


@pytest.mark.parametrize(("models_status", "posts"), [(503, 3), (200, 15)])
def test_a_server_that_stays_down_gets_no_more_requests_for_a_time(flaky, monkeypatch, models_status, posts):
    client = Client(flaky.url, None, 5, retries=2)
    flaky.script = [503] * posts
    flaky.models_status = models_status
    for _ in range(20):
        with pytest.raises(OSError, match="answered 503") as failure:
            client.complete({})
    assert (failure.type, flaky.posts) == (ServerDownError, posts)
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert client.complete({}) == {"ok": True}


def test_a_closed_port_is_waited_for_only_if_it_has_answered_before(flaky):
    client = Client(flaky.url, None, 5, retries=2)
    flaky.shutdown()
    flaky.server_close()
    with pytest.raises(ServerDownError, match="gave no answer"):
        Client(flaky.url, None, 5)
    assert flaky.waits == []
    with pytest.raises(ServerDownError, match="is down"):
        client.complete({})
    assert len(flaky.waits) == 2
