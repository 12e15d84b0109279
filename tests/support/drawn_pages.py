"""Documents for the tests of `parse`, and a stand-in for vLLM on loopback."""

import base64
import http.server
import io
import json
import threading
from contextlib import contextmanager, suppress

from PIL import Image


def write_pdf(path, pages, catalog="", trailer=""):
    """Each page is its width and height in points, its drawing commands, and more entries for its dictionary."""
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>", f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"]
    font = "/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Courier-Bold>>>>>>"
    for width, height, commands, more in pages:
        contents = f"/Contents {len(objects) + 2} 0 R"
        objects += [f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 {width} {height}]{font}{contents}{more}>>"]
        objects += [f"<</Length {len(commands)}>>stream\n{commands}\nendstream"]
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n%%EOF"
    path.write_bytes((text + table + end).encode())
    return path


def grey_page(level, width=72, height=144, more=""):
    return width, height, f"{level / 255} g 0 0 {width} {height} re f", more


def grey_pdf(path, *levels):
    return write_pdf(path, [grey_page(level) for level in levels])


@contextmanager
def grey_server():
    """Reads a page as "grey N", after its top left pixel. `on_page(N)` may give another status and choice."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": httpd.models})

        def do_POST(self):
            httpd.body = body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            url = body["messages"][0]["content"][0]["image_url"]["url"]
            level = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).getpixel((0, 0))[0]
            httpd.seen.append(level)
            status, choice = httpd.on_page(level) or answer(f"<x_0.1><y_0.5>grey {level}<x_0.9><y_0.75><class_Text>")
            self.reply(status, {"choices": [choice]})

        def reply(self, status, content):
            with suppress(OSError):  # the client may have been killed
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as httpd:
        httpd.request_queue_size = 32
        httpd.server_bind()
        httpd.server_activate()
        httpd.url, httpd.seen, httpd.on_page = f"http://127.0.0.1:{httpd.server_port}", [], lambda level: None
        httpd.models = [{"id": "tiny", "root": "one"}]
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        try:
            yield httpd
        finally:
            httpd.shutdown()


def answer(text, finish_reason="stop", status=200):
    return status, {"message": {"content": text}, "finish_reason": finish_reason}
