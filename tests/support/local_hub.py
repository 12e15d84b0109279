"""A stand-in for the Hub on loopback, with as much of its protocol as downloading a model needs."""

import hashlib
import http.server
import json
import re
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

API = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(/(?P<kind>revision|tree)/(?P<revision>[^/]+)(/(?P<path>.+))?)?")
FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/(?P<kind>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        address = unquote(urlsplit(self.path).path)
        request = API.fullmatch(address) or FILE.fullmatch(address)
        branches = self.server.repos.get(request["repo"], {}) if request else {}
        for branch, folder in branches.items():
            commit = digest(str(folder).encode())
            if (request["revision"] or "main") in (branch, commit):
                return self.answer(request, folder, commit)
        return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, request, folder, commit):
        headers = {"X-Repo-Commit": commit}
        target = folder / (request["path"] or "")
        if not target.exists():
            return self.reply(404, b"{}", headers | {"X-Error-Code": "EntryNotFound"})
        if request["kind"] == "resolve":
            content = target.read_bytes()
            return self.reply(200, content, headers | {"ETag": digest(content)})
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in target.rglob("*") if path.is_file()}
        if request["kind"] == "tree":
            body = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)} for name, data in files.items()
            ]
        else:
            body = {"id": request["repo"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(200, json.dumps(body).encode(), headers)

    def reply(self, status, content, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def local_hub(repos):
    """`repos` gives the folder of each branch of each repo id. Yields the environment of a process that uses it."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos = repos
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HUB_OFFLINE": "0",
                "HF_HUB_DISABLE_TELEMETRY": "1",
                "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
                "NO_PROXY": "127.0.0.1",
                "no_proxy": "127.0.0.1",
            }
        finally:
            server.shutdown()
