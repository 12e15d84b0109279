"""Requests to our own server, and that server in a thread."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

from nemotron_h_vl.server.engine import Engine
from nemotron_h_vl.server.running import Server, listen
from nemotron_h_vl.server.settings import Settings

PATIENCE = 120  # seconds, for a machine that is busy
COMPLETIONS = "/v1/chat/completions"


def linked(url, kind="image", **more):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url, **more}}


def start_request(url, path, body=None, **headers):
    """The connection, without waiting for the response. A dict is sent as JSON, and an iterator in chunks."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, content, {"Content-Type": "application/json"} | headers)
    return connection


def finish_request(connection):
    with closing(connection):
        response = connection.getresponse()
        return response.status, json.load(response)


def send(url, path, body=None, **headers):
    """The status and the JSON."""
    return finish_request(start_request(url, path, body, **headers))


def wait_for_requests(url, count):
    """Until so many are running or waiting."""
    deadline = time.monotonic() + PATIENCE
    while send(url, "/health")[1]["requests"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def serving(model, processor, **settings):
    with listen("127.0.0.1", 0) as listener:
        server = Server(Engine(model, processor, Settings("tiny", **settings)), listener)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            yield server
        finally:
            server.stop()
            thread.join()
