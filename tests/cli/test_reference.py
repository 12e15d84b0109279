"""`reference`, and `compare` against a stand-in server on loopback."""

import http.server
import json
import threading

import pytest
import torch
from support import ROOT, assert_close, checkpoints, clip, data_url, encoded, picture, says
from support.video_samples import write_video
from transformers import GenerationConfig

from nemotron_h_vl.cli.main import main

VECTORS = {case["name"]: case for case in json.loads((ROOT / "tests/data/nano_vectors.json").read_text())["cases"]}
IMAGE, VIDEO = (checkpoints.VOCABULARY[token] for token in ("<image>", "<video>"))
TEXT_CASE = {"name": "text", "messages": [{"role": "user", "content": "Say something."}]}
RECORD = {
    "name": "sky",
    "for_vllm": True,
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "prompt_tokens": 4,
    "prompt_token_ids": [1, VIDEO, VIDEO, 20],
    "token_ids": [30, 40],
    "top_logprobs": [[[30, -0.5, "a"], [31, -1.0, "b"]], [[40, -0.7, "c"], [41, -0.8, "d"]]],
    "request": {"messages": TEXT_CASE["messages"], "max_tokens": 2},
}
SAME = [{30: -0.5, 31: -1.0}, {40: -0.7, 41: -0.8}]


def record(folder, model, cases, *flags):
    content = cases if isinstance(cases, bytes) else "\n".join(map(json.dumps, cases)).encode()
    (folder / "cases.jsonl").write_bytes(content)
    status = main(["reference", str(folder / "cases.jsonl"), str(folder / "out.jsonl"), f"--model={model}", *flags])
    return None if status else [json.loads(line) for line in (folder / "out.jsonl").read_text().splitlines()]


def test_reference_records_what_vllm_gave(tmp_path):
    model = checkpoints.write_published(tmp_path / "model", checkpoints.make_config(vision={}))
    GenerationConfig(do_sample=True, repetition_penalty=5.0).save_pretrained(model)
    (tmp_path / "a.png").write_bytes(png := encoded(picture(1, 250, 190)))
    messages = [says("user", {"type": "image", "path": "a.png"}, "Describe.")]
    cases = [TEXT_CASE, {"name": "six_tiles", "messages": messages, "max_num_tiles": 6}]
    records = record(tmp_path, model, cases, "--for-vllm", "--max-new-tokens=12")
    for ours, case in zip(records, cases, strict=True):
        theirs = VECTORS[case["name"]]
        assert (ours["prompt_token_ids"], ours["token_ids"]) == (theirs["prompt_token_ids"], theirs["token_ids"])
        best = [[entry[:2] for entry in step] for step in ours["top_logprobs"]]
        assert_close(torch.tensor(best), torch.tensor(theirs["top_logprobs"]))
    assert records[1]["request"] == {
        "messages": [says("user", {"type": "image_url", "image_url": {"url": data_url(png)}}, "Describe.")],
        "max_tokens": 12,
        "mm_processor_kwargs": {"max_num_tiles": 6},
    }


def test_reference_counts_a_pruned_prompt_and_follows_its_flags(published, tmp_path):
    write_video(tmp_path / "a.mp4", list(clip(0, 32, 32, 9)))
    case = {"messages": [says("user", {"type": "video_url", "video_url": {"url": "a.mp4"}})], "max_tokens": 2}
    flags = ("--num-frames=5", "--video-pruning-rate=0.5", "--top-logprobs=3")
    (plain,) = record(tmp_path, published, [case], *flags)
    assert (plain["prompt_token_ids"].count(VIDEO), len(plain["prompt_token_ids"]) - plain["prompt_tokens"]) == (20, 10)
    assert ([len(step) for step in plain["top_logprobs"]], plain["name"], plain["for_vllm"]) == (
        [3, 3],
        "line 1",
        False,
    )
    assert record(tmp_path, published, [case], *flags) is None
    (rounded,) = record(tmp_path, published, [case], *flags, "--overwrite", "--dtype=bfloat16")
    assert 1e-4 < abs(rounded["top_logprobs"][0][0][1] - plain["top_logprobs"][0][0][1]) < 0.5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(published, tmp_path, encoding):
    case = {"name": "é", "messages": [says("user", "One\u2028line?")], "max_tokens": 1}
    line = json.dumps(case, ensure_ascii=False)
    messy = record(tmp_path, published, f"\r\n{line}\r\n \r\n{line}\r\n\r\n".encode(encoding))
    assert messy == record(tmp_path, published, [case, case], "--overwrite")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{oops", "column 2"),
        ("[]", "one JSON object"),
        ('{"prompt": "Hi"}', "not 'prompt'"),
        ("{}", "needs 'messages'"),
        ('{"messages": [{"role": "user", "content": 3}]}', "not int"),
        ('{"messages": [{"role": "robot", "content": "Hi"}]}', "Unknown role"),
        ('{"messages": [{"role": "user", "content": [{"type": "image", "path": "absent.png"}]}]}', "absent.png"),
    ],
)
def test_a_bad_case_is_named_before_the_weights_load(published, tmp_path, capsys, line, message):
    assert record(tmp_path, published, f"{json.dumps(TEXT_CASE)}\n\n{line}".encode()) is None
    error = capsys.readouterr().err
    assert ("line 3" in error, message in error, "Loading" in error) == (True, True, False)
    assert [path.name for path in tmp_path.iterdir()] == ["cases.jsonl"]


@pytest.fixture
def compare(tmp_path, capsys):
    """Runs `compare` against a server that answers with these steps, whose first token is the one it chose."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200 if self.path == "/v1/models" else 404, {"data": [{"id": "tiny"}]})

        def do_POST(self):
            run.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.reply(*run.answer)

        def reply(self, status, content):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    def run(steps, *flags, prompt=(1, IMAGE, IMAGE, 20), status=200, alternatives=9, **recorded):
        tops = [
            [{"token": f"token_id:{t}" if isinstance(t, int) else t, "logprob": p} for t, p in step.items()]
            for step in steps
        ]
        choice = {
            "logprobs": {"content": [top[0] | {"top_logprobs": top[:alternatives]} for top in tops]} if steps else None
        }
        usage = {"prompt_tokens": len(prompt or RECORD["prompt_token_ids"])}
        run.answer = status, {"choices": [choice], "usage": usage, "prompt_token_ids": prompt}
        (tmp_path / "reference.jsonl").write_text(json.dumps(RECORD | recorded))
        status = main(["compare", str(tmp_path / "reference.jsonl"), f"http://127.0.0.1:{httpd.server_port}", *flags])
        return status, "".join(capsys.readouterr())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,)).start()
        run.stop = lambda: (httpd.shutdown(), httpd.server_close())
        yield run
        httpd.shutdown()


@pytest.mark.parametrize(
    ("steps", "options", "status", "text"),
    [
        (SAME, {}, 0, "ok    sky: the same 2 tokens; log-probabilities within 0"),
        ([SAME[0], {41: -0.7, 40: -0.8}], {}, 0, "step 2, the reference has 40 ('c') and the server 41 ('d'), each in"),
        ([{31: -0.7, 30: -0.8}, {98: -1, 99: -2}], {}, 0, "step 1"),
        ([SAME[0], {99: -0.6, 40: -0.7}], {}, 1, "the server 99, not each in the other's top 2"),
        ([SAME[0], {41: -0.7, 99: -0.8}], {}, 1, "not each"),
        ([SAME[0], {40: -0.7, 41: -1.4}], {}, 1, "41 ('d') has log-probability -0.8 in the reference and -1.4 on"),
        ([{30: -9.0}, {40: -9.0}], {"alternatives": 0}, 1, "and -9 on the server"),
        ([{30: float("nan")}], {}, 1, "nan"),
        (SAME[:1], {}, 1, "ends after 2 tokens, and the server 1"),
        (SAME, {"prompt": (1, IMAGE, 20, 20)}, 1, "first differs at position 2"),
        (SAME, {"prompt": (1, IMAGE, IMAGE)}, 1, "has 4 tokens in the reference and 3 on the server"),
        (SAME, {"prompt": (1, 20, IMAGE), "prompt_tokens": 3}, 0, "the same"),
        (SAME, {"prompt_tokens": 3, "for_vllm": False}, 1, "record the reference with --for-vllm"),
        ([{"a": -0.5, "b": -1.0}, {"c": -0.7, "z": -0.8}], {"prompt": None}, 0, "the same 2 tokens"),
        ([{"z": -0.5, "a": -0.6}], {"prompt": None}, 1, "the server 'z'"),
        (SAME, {"status": 400}, 1, "answered 400"),
        ([], {}, 1, "lacks log-probabilities"),
    ],
)
def test_compare_shows_the_first_difference(compare, steps, options, status, text):
    got, output = compare(steps, **options)
    assert got == status
    assert text in output


def test_compare_asks_greedily_and_follows_its_flags(compare):
    near = [SAME[0], {40: -0.7, 41: -0.81}]
    assert [compare(near, f"--tolerance={gap}")[0] for gap in (0.005, 0.02, "inf")] == [1, 0, 0]
    wanted = RECORD["request"] | {"model": "tiny", "temperature": 0, "repetition_penalty": 1, "top_logprobs": 2}
    assert {name: compare.body[name] for name in wanted} == wanted
    compare(SAME, "--served-model-name=other")
    assert compare.body["model"] == "other"
    compare.stop()
    assert "/v1/models gave no answer" in compare(SAME)[1]


def test_compare_refuses_a_file_of_cases(tmp_path, capsys):
    (tmp_path / "cases.jsonl").write_text(json.dumps(TEXT_CASE))
    assert main(["compare", str(tmp_path / "cases.jsonl"), "no-server"]) == 1
    assert "that `nemotron-h-vl reference` wrote" in capsys.readouterr().err
