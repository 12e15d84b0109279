"""`batch --server`, against a stand-in on loopback that reads an image as the level of its top left pixel."""

import base64
import http.server
import io
import json
import threading
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from support import clip, picture
from support.drawn_pages import grey_pdf
from support.serving import serving
from support.video_samples import write_video

from nemotron_h_vl.cli.batch_server import read_reply
from nemotron_h_vl.cli.main import main
from nemotron_h_vl.client import retries


def completion(finish_reason="stop", **message):
    usage = {"prompt_tokens": 7, "completion_tokens": 2}
    return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


def content_of(body):
    part = body["messages"][-1]["content"][0]
    return base64.b64decode(part[part["type"]]["url"].partition(",")[2])


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(503 if self.server.is_down else 200, {"data": [{"id": "tiny", "root": self.server.root}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        is_video = body["messages"][-1]["content"][0]["type"] == "video_url"
        level = -1 if is_video else Image.open(io.BytesIO(content_of(body))).getpixel((0, 0))[0]
        self.reply(self.server.status_for(level), completion(content=str(level)))

    def reply(self, status, content):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(retries, "FIRST_WAIT", 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        httpd.bodies = []
        httpd.root = "weights"
        httpd.is_down = False
        httpd.status_for = lambda level: 200
        flags = [f"--server=http://127.0.0.1:{httpd.server_port}", "--output=out.jsonl"]
        httpd.batch = lambda *arguments: main(["batch", "Level?", *arguments, *flags])
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        yield httpd
        httpd.shutdown()


def rows():
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def test_requests_overlap_and_a_passing_failure_is_retried(served):
    grey_pdf(Path("a.pdf"), 10, 20, 30, 40)
    together = threading.Barrier(4, timeout=30)
    statuses = {10: [200], 20: [429, 503, 200], 30: [400], 40: [200]}

    def status_for(level):
        if len(served.bodies) <= 4:
            together.wait()
        return statuses[level].pop(0)

    served.status_for = status_for
    assert served.batch("a.pdf", "--concurrency=4") == 1
    assert {row["page"]: row.get("answer") for row in rows()} == {1: "10", 2: "20", 3: None, 4: "40"}


def test_a_server_that_goes_down_stops_the_run_and_the_same_command_goes_on(served, capsys):
    grey_pdf(Path("a.pdf"), 10, 20, 30, 40)

    def status_for(level):
        served.is_down = level > 20
        return 503 if served.is_down else 200

    served.status_for = status_for
    assert served.batch("a.pdf", "--concurrency=1", "--retries=1") == 1
    assert "the same command goes on" in capsys.readouterr().err
    assert (len(served.bodies), len(rows())) == (4, 2)
    served.is_down = False
    served.status_for = lambda level: 200
    assert served.batch("a.pdf") == 0
    assert (len(served.bodies), sorted(row["answer"] for row in rows())) == (6, ["10", "20", "30", "40"])
    served.root = "other weights"
    assert served.batch("a.pdf") == 1


def test_our_own_server_gives_the_rows_of_a_local_run(published, model, processor, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(0, 200, 64).save("a.jpg")
    grey_pdf(Path("a.pdf"), 10)
    write_video(Path("a.mp4"), list(clip(0, 64, 64, 4)))
    Path("schema.json").write_text('{"enum": ["yes", "no"]}')
    reasoning = ["--thinking-budget=3", "--temperature=0", "--schema=schema.json", "--max-new-tokens=30"]

    def replies(*arguments):
        assert main(["batch", "What?", *arguments, "--output=out.jsonl", "--overwrite"]) == 0
        return {row["source"]: row | {"model": None, "settings": None} for row in rows()}

    with serving(model, processor) as server:
        for job in (["a.jpg", "a.pdf", "--max-num-tiles=2", *reasoning], ["a.mp4", "--max-new-tokens=4"]):
            assert replies(*job, f"--server={server.url}") == replies(*job, f"--model={published}")


def test_the_request_has_the_flags(served):
    Image.new("RGB", (8, 8), (5, 5, 5)).save("a.png")
    Path("schema.json").write_text('{"type": "integer"}')
    flags = ["--system=Count.", "--schema=schema.json", "--thinking-budget=9", "--seed=0", "--max-num-tiles=2"]
    assert served.batch("a.png", *flags) == 0
    (body,) = served.bodies
    texts = [[part.get("text") for part in message["content"]] for message in body.pop("messages")]
    assert texts == [["Count.", "/think"], [None, "Level?", "/think"]]
    assert body == {
        "model": "tiny",
        "max_tokens": 16384,
        "temperature": 0.6,
        "top_p": 0.95,
        "seed": 0,
        "chat_template_kwargs": {"enable_thinking": True},
        "thinking_token_budget": 9,
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"type": "integer"}}},
        "mm_processor_kwargs": {"max_num_tiles": 2},
    }
    assert rows()[0]["parsed"] == 5


def test_the_server_sees_what_a_local_model_would_and_no_bad_file(served):
    Image.new("RGB", (8, 4)).save("1.jpg")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (8, 4)).save("2.jpg", exif=exif)
    Image.new("RGBA", (8, 4)).save("3.png")
    write_video(Path("4.mp4"), list(clip(0, 64, 64, 4)))
    Path("5.mp4").write_text("Text")
    Path("6.jpg").write_bytes(Path("1.jpg").read_bytes()[:-20])
    assert served.batch(".", "--concurrency=1") == 1
    plain, turned, clear, video = map(content_of, served.bodies)
    assert (plain, video) == (Path("1.jpg").read_bytes(), Path("4.mp4").read_bytes())
    assert Image.open(io.BytesIO(turned)).size == (4, 8)
    assert Image.open(io.BytesIO(clear)).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    ("given", "reasoning", "answer"),
    [
        (completion(reasoning="Hm.\n", content="\n\nYes.\n"), "Hm.", "Yes."),
        (completion(reasoning_content="Hm.", content="Yes."), "Hm.", "Yes."),
        (completion(content="Hm.\n</think>\n\nYes."), "Hm.", "Yes."),
        (completion("length", content="Hm"), "Hm", ""),
        (completion("length", reasoning="Hm", content=None), "Hm", ""),
    ],
)
def test_reasoning_is_found_with_a_parser_on_the_server_or_without(given, reasoning, answer):
    reply = read_reply(given, thinking=True, has_schema=False)
    assert (reply.reasoning, reply.answer) == (reasoning, answer)


@pytest.mark.parametrize("given", [{}, [], completion("abort", content="1"), completion(content="Not JSON")])
def test_a_strange_answer_is_an_error(given):
    with pytest.raises(ValueError, match="The server"):
        read_reply(given, thinking=False, has_schema=True)
