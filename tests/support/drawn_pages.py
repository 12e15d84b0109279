"""Documents for the tests of `parse`, and a stand-in for vLLM on loopback."""

import base64
import hashlib
import http.server
import io
import json
import re
import threading
from contextlib import contextmanager, suppress

from PIL import Image

COURIER = "<</Type/Font/Subtype/Type1/BaseFont/Courier-Bold>>"


def write_pdf(path, pages, catalog="", trailer="", font=COURIER, resources="", extras=()):
    """Each page is its width and height in points, its drawing commands, and more entries for its dictionary.

    `extras` are objects that follow the pages: for one page, from number 5.
    """
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [f"<</Type/Catalog/Pages 2 0 R{catalog}>>", f"<</Type/Pages/Count {len(pages)}/Kids[{kids}]>>"]
    resources = f"/Resources<</Font<</F {font}>>{resources}>>"
    for width, height, commands, more in pages:
        contents = f"/Contents {len(objects) + 2} 0 R"
        objects += [f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 {width} {height}]{resources}{contents}{more}>>"]
        objects += [stream(commands)]
    objects += extras
    text, table = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer<</Size {len(objects) + 1}/Root 1 0 R{trailer}>>\nstartxref\n{len(text)}\n%%EOF"
    path.write_bytes((text + table + end).encode())
    return path


def stream(content, entries=""):
    return f"<<{entries}/Length {len(content)}>>stream\n{content}\nendstream"


def grey_page(level, width=72, height=144, more=""):
    return width, height, f"{level / 255} g 0 0 {width} {height} re f", more


def grey_pdf(path, *levels):
    return write_pdf(path, [grey_page(level) for level in levels])


@contextmanager
def grey_server():
    """Reads a page as "grey N", after its top left pixel. `on_page(N)` may give another status and choice.

    It streams if asked to. A choice's content may then be an iterator of pieces, or of events.
    """

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, {"data": httpd.models})

        def do_POST(self):
            httpd.body = body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            url = body["messages"][0]["content"][0]["image_url"]["url"]
            httpd.image = image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
            level = image.getpixel((0, 0))[0]
            httpd.seen.append(level)
            status, choice = httpd.on_page(level) or answer(f"<x_0.1><y_0.5>grey {level}<x_0.9><y_0.75><class_Text>")
            if status == 200 and body.get("stream") and httpd.streams and choice:
                self.send_events(choice["message"]["content"], choice["finish_reason"])
            else:
                self.reply(status, {"choices": [choice]})

        def send_events(self, content, finish_reason):
            def send(event):
                self.wfile.write(f"data: {json.dumps(event)}\r\n\r\n".encode())

            with suppress(OSError):  # the client may hang up
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream; charset=utf-8")
                self.end_headers()
                send({"choices": [{"delta": {"role": "assistant"}, "finish_reason": None}]})
                for piece in re.findall("(?s).{1,7}", content) if isinstance(content, str) else content:
                    send({"choices": [{"delta": {"content": piece}}]} if isinstance(piece, str) else piece)
                send({"choices": [{"delta": {"content": ""}, "finish_reason": finish_reason}]})
                self.wfile.write(b"data: [DONE]\n\n")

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
        httpd.streams = True
        httpd.models = [{"id": "tiny", "root": "one"}]
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        try:
            yield httpd
        finally:
            httpd.shutdown()


def answer(text, finish_reason="stop", status=200):
    return status, {"message": {"content": text}, "finish_reason": finish_reason}


def japanese_font(encoding="UniJIS-UCS2-H", ordering="Japan1"):
    """Named, and not embedded."""
    system = f"/CIDSystemInfo<</Registry(Adobe)/Ordering({ordering})/Supplement 2>>"
    descriptor = "/FontDescriptor<</Type/FontDescriptor/FontName/HeiseiMin-W3/Flags 6>>"
    glyphs = f"<</Type/Font/Subtype/CIDFontType0/BaseFont/HeiseiMin-W3{system}{descriptor}>>"
    return f"<</Type/Font/Subtype/Type0/BaseFont/HeiseiMin-W3/Encoding/{encoding}/DescendantFonts[{glyphs}]>>"


def encrypted_pdf(path, level, password):
    """Revision 2 of the standard security handler. The grey is an annotation, so there is no stream to encrypt."""
    padding = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")
    owner = bytes(32)
    permissions = (-4).to_bytes(4, "little", signed=True)
    key = hashlib.md5((password.encode("latin-1") + padding)[:32] + owner + permissions + b"\0").digest()[:5]
    handler = f"/Filter/Standard/V 1/R 2/P -4/O<{owner.hex()}>/U<{rc4(key, padding).hex()}>"
    square = f"/Annots[<</Subtype/Square/Rect[-9 -9 99 99]/IC[{level / 255}]>>]"
    return write_pdf(path, [(72, 72, "", square)], trailer=f"/Encrypt<<{handler}>>/ID[<00><00>]")


def rc4(key, data):
    state = list(range(256))
    j = 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    result = bytearray()
    j = 0
    for i, byte in enumerate(data, 1):
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return result


def block(body, kind="Text", box=(0.1, 0.2, 0.3, 0.4)):
    return "<x_{}><y_{}>{}<x_{}><y_{}><class_{}>".format(*box[:2], body, *box[2:], kind)


def tabular(*rows):
    return "\\begin{tabular}{cc}\n" + "".join(f"{row}\\\\\n" for row in rows) + "\\end{tabular}"
