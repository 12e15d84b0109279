"""OpenAI's own client against one process of `nemotron-h-vl serve`. The oracle is the same model, without a cache."""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image
from support import ROOT, assert_close, chat_inputs, data_url, encoded, says
from support.serving import COMPLETIONS, PATIENCE, finish_request, linked, send, start_request, wait_for_requests
from support.video_samples import write_video
from transformers import AutoModelForImageTextToText, AutoProcessor

from nemotron_h_vl import demo
from nemotron_h_vl.cli.main import main
from nemotron_h_vl.demo.scenes import Figure, draw_scene

pytestmark = pytest.mark.slow

KEY = "open sesame"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
SCENE = linked(data_url(demo.SCENE.read_bytes()))
DESCRIBE = [says("user", SCENE, "What is in the picture?")]
COLOUR = [says("user", SCENE, "What colour is the square?")]
DESCRIPTION = "A red circle and a blue square."
ENDLESS = {"messages": DESCRIBE, "min_tokens": 100_000, "max_tokens": 100_000}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    log = tmp_path_factory.mktemp("serve") / "log"
    flags = ["--model=demo", "--device=cpu", "--port=0", "--max-queue=2", "--max-body-bytes=200000", "--api-key", KEY]
    program = "import sys; from nemotron_h_vl.cli.main import main; sys.exit(main())"
    with (
        log.open("w") as stderr,
        subprocess.Popen([sys.executable, "-c", program, "serve", *flags], stderr=stderr) as process,
    ):
        try:
            while not (found := re.search(r"Serving demo at (\S+), with", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield found[1]
        finally:
            process.terminate()
        assert process.wait(PATIENCE) == 0
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=PATIENCE) as client:
        yield client


@pytest.fixture(scope="module")
def create(client):
    return lambda messages, **fields: client.chat.completions.create(model="demo", messages=messages, **fields)


@pytest.fixture(scope="module")
def local():
    return AutoModelForImageTextToText.from_pretrained(demo.CHECKPOINT), AutoProcessor.from_pretrained(demo.CHECKPOINT)


@torch.no_grad()
def logits_for(local, messages, tokens):
    """Those that each of the tokens was chosen from, in one pass."""
    model, processor = local
    inputs = chat_inputs(processor, messages)
    ids = torch.cat([inputs.pop("input_ids"), torch.tensor([tokens[:-1]], dtype=torch.long)], dim=1)
    del inputs["attention_mask"]
    return model(input_ids=ids, **inputs).logits[0, -len(tokens) :]


def new_scene(seed):
    return linked(data_url(encoded(draw_scene([Figure("green", "triangle"), Figure("black", "cross")], Random(seed)))))


def test_models_and_health(client, url):
    assert [(model.id, model.root) for model in client.models.list()] == [("demo", "demo")]
    assert client.models.retrieve("demo").object == "model"
    assert send(url, "/health")[1]["status"] == "ok"
    with pytest.raises(openai.NotFoundError) as refusal:
        client.chat.completions.create(model="gpt-4o", messages=DESCRIBE)
    assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.embeddings.create(model="demo", input="Hi")


def test_the_guides_examples_print_what_it_shows(url, capsys):
    blocks = MarkdownIt().parse((ROOT / "docs" / "guides" / "serving.md").read_text(encoding="utf-8"))
    code, shown = ("".join(block.content for block in blocks if block.info == kind) for kind in ("python", "text"))
    exec(code.replace("http://127.0.0.1:8000/v1", url).replace("unused", KEY), {})
    assert capsys.readouterr().out == shown != ""


def test_an_answer_with_its_usage(create, local):
    completion = create(DESCRIBE)
    openai.types.chat.ChatCompletion.model_validate(completion.to_dict())  # the client itself checks no types
    (choice,) = completion.choices
    assert (choice.message.content, choice.message.reasoning, choice.finish_reason) == (DESCRIPTION, None, "stop")
    model, processor = local
    inputs = chat_inputs(processor, DESCRIBE)
    total = model.generate(**inputs, max_new_tokens=50).shape[1]
    assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (inputs.input_ids.shape[1], total)


@pytest.mark.parametrize(
    "switch", [{"reasoning_effort": "low"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}]
)
def test_reasoning_has_its_own_field(create, switch):
    message = create(COLOUR, **switch).choices[0].message
    assert (message.reasoning, message.content) == ("I see a red circle and a blue square.", "Blue.")


def test_a_thinking_budget(create):
    completion = create([says("system", "/think"), *COLOUR], max_tokens=40, extra_body={"thinking_token_budget": 5})
    assert completion.choices[0].message.reasoning == "I see a red circle"


def test_a_stream_adds_up_to_the_completion(create):
    fields = {"reasoning_effort": "high", "logprobs": True, "top_logprobs": 2, "n": 2}
    whole = create(COLOUR, **fields)
    *chunks, last = create(COLOUR, stream=True, stream_options={"include_usage": True}, **fields)
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert [choice.index for choice in whole.choices] == [0, 1]
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert [piece.delta.content for piece in own if piece.delta.content] == ["Blue", "."]
        assert "".join(getattr(piece.delta, "reasoning", "") for piece in own) == choice.message.reasoning
        assert [entry for piece in own for entry in piece.logprobs.content] == choice.logprobs.content
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + ["stop"]


def test_stop_and_length(create):
    stopped = create(DESCRIBE, stop=["le an", "never"]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("A red circ", "stop")
    chunks = create(DESCRIBE, stop="le an", stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "A red circ"
    cut = create(DESCRIBE, max_completion_tokens=2).choices[0]
    assert (cut.message.content, cut.finish_reason) == ("A red", "length")


def test_a_seed_decides_its_own_answer_and_no_other(create):
    def sample(**fields):
        completion = create([says("user", "Zq")], temperature=2, max_tokens=16, extra_body={"min_tokens": 16}, **fields)
        return completion.choices[0].message.content

    first, after_first, second, after_second = sample(seed=1), sample(), sample(seed=1), sample()
    assert first == second != sample(seed=2)
    assert after_first != after_second


@pytest.mark.parametrize("narrowing", [{"top_p": 1e-6}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-30}])
def test_narrow_sampling_is_greedy(create, narrowing):
    def answer(**fields):
        return create([says("user", "Zq")], max_tokens=12, extra_body={"min_tokens": 12, "seed": 0} | fields)

    greedy = answer(temperature=0).choices[0].message.content
    assert answer(**{"temperature": 2} | narrowing).choices[0].message.content == greedy


def test_penalties_follow_openais_formula_and_leave_the_logprobs_alone(create, local):
    fields = {"frequency_penalty": 1.5, "presence_penalty": 2, "logit_bias": {"100": 14}, "max_tokens": 24}
    extra = {"return_token_ids": True, "min_tokens": 24, "repetition_penalty": 1.3}
    completion = create(DESCRIBE, logprobs=True, top_logprobs=3, extra_body=extra, **fields)
    (choice,) = completion.choices
    tokens = choice.token_ids
    logits = logits_for(local, DESCRIBE, tokens)
    assert 100 in tokens
    for step, (token, entry) in enumerate(zip(tokens, choice.logprobs.content, strict=True)):
        scores = logits[step].clone()
        scores[100] += 14
        seen = list({*completion.prompt_token_ids, *tokens[:step]})
        scores[seen] = torch.where(scores[seen] > 0, scores[seen] / 1.3, scores[seen] * 1.3)
        counts = torch.bincount(torch.tensor(tokens[:step], dtype=torch.long), minlength=len(scores))
        scores -= 1.5 * counts + 2 * (counts > 0)
        scores[local[0].generation_config.eos_token_id] = -torch.inf
        assert token == scores.argmax()
        logprobs = logits[step].log_softmax(0)
        got = torch.tensor([entry.logprob, *(top.logprob for top in entry.top_logprobs)])
        assert_close(got, torch.cat([logprobs[token, None], logprobs.topk(3).values]), 1e-3)


class Answer(pydantic.BaseModel):
    """Tell the colour."""

    colour: Literal["Red", "Blue"]
    other: None


def test_a_schema_holds_after_the_reasoning(client):
    fields = {"model": "demo", "messages": COLOUR, "response_format": Answer}
    message = client.chat.completions.parse(reasoning_effort="low", **fields).choices[0].message
    assert isinstance(message.parsed, Answer)
    assert message.reasoning == "I see a red circle and a blue square."
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(max_tokens=3, **fields)


def test_a_tool_is_called_and_its_result_continues_the_conversation(client, create):
    tools = [openai.pydantic_function_tool(Answer)]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    choice = create(COLOUR, **fields).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Answer")
    named = {"type": "function", "function": {"name": "Answer"}}
    with client.chat.completions.stream(model="demo", messages=COLOUR, tools=tools, tool_choice=named) as stream:
        message = stream.get_final_completion().choices[0].message
    assert message.tool_calls[0].function.parsed_arguments == Answer.model_validate_json(call.function.arguments)

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Noted."}
    completion = create([*COLOUR, message, result], tools=tools, tool_choice="none", max_tokens=3)
    assert completion.choices[0].message.tool_calls is None
    assert completion.usage.prompt_tokens_details.cached_tokens > completion.usage.prompt_tokens / 2


def test_only_what_is_new_is_computed_and_the_answer_is_that_of_a_fresh_run(create, local):
    processor = local[1]
    first = [says("user", new_scene(1), "What shape is green?")]
    follow_up = [*first, says("assistant", "Triangle."), says("user", "What colour is the cross?")]
    another_question = [says("user", new_scene(1), "What colour is the cross?")]
    another_picture = [says("user", new_scene(2), "What shape is green?")]
    history = chat_inputs(processor, first, add_generation_prompt=False).input_ids[0]
    end_of_picture = (history == processor.image_token_id).nonzero().max() + 1
    cases = [(first, 0), (another_picture, 0), (follow_up, len(history)), (another_question, end_of_picture)]
    for messages, cached in [*cases, (first, len(history))]:
        completion = create(messages, logprobs=True, extra_body={"return_token_ids": True})
        assert completion.usage.prompt_tokens_details.cached_tokens == cached
        (choice,) = completion.choices
        want = logits_for(local, messages, choice.token_ids).log_softmax(1).max(1)
        assert choice.token_ids == want.indices.tolist()
        assert_close(torch.tensor([entry.logprob for entry in choice.logprobs.content]), want.values)


def test_compare_passes_on_text_images_video_and_tools(url, tmp_path, monkeypatch, capsys):
    frame = Image.open(demo.SCENE).convert("RGB").resize((160, 96))
    write_video(tmp_path / "clip.mp4", [np.asarray(frame)] * 20)
    video = [says("user", {"type": "video", "path": "clip.mp4"}, "What is in the video?")]
    cases = [
        {"messages": [says("system", "Be brief."), says("user", "Hello")]},
        {"messages": DESCRIBE, "max_num_tiles": 1},
        {"messages": [says("system", "/think"), *COLOUR]},
        {"messages": video},
        {"messages": [*video, says("assistant", "Shapes."), says("user", "What shape is red?")]},
        {"messages": COLOUR, "tools": [{"type": "function", "function": {"name": "wait"}}]},
    ]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    assert main(["reference", "cases.jsonl", "reference.jsonl", "--model=demo", "--max-new-tokens=20"]) == 0
    assert main(["compare", "reference.jsonl", url, "--tolerance=1e-3"]) == 0, capsys.readouterr().out
    assert capsys.readouterr().out.count(": the same ") == len(cases)


def test_batch_sends_its_job_here(url, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    output = tmp_path / "answers.jsonl"
    flags = ["--output", str(output), "--server", url, "--thinking-budget=30"]
    assert main(["batch", "What colour is the square?", str(demo.SCENE), *flags]) == 0
    row = json.loads(output.read_text())
    assert (row["reasoning"], row["answer"]) == ("I see a red circle and a blue square.", "Blue.")


REFUSED = [
    ({"best_of": 2}, "best_of is not supported"),
    ({"modalities": ["text", "audio"]}, "modalities.1"),
    ({"temperature": 3}, "temperature"),
    ({"max_tokens": "5"}, "max_tokens"),
    ({"max_tokens": 10**9}, "context"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"logit_bias": {"99999": 1}}, "99999"),
    ({"tools": [{"type": "web_search"}]}, "only functions"),
    ({"tool_choice": {"type": "function", "name": "look"}}, "tool_choice: only functions"),
    ({"tool_choice": "required"}, "no such tool"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "objekt"}}}}, "objekt"),
    ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, "contradict"),
    ({"mm_processor_kwargs": {"allow_paths_and_urls": True}}, "not supported"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "user"}]}, "needs content"),
    ({"messages": [{"role": "user", "content": "What?", "images": ["AAAA"]}]}, "the key 'images'"),
    ({"messages": [{"role": "user", "content": "What?", "audios": ["AAAA"]}]}, "the key 'audios'"),
    ({"messages": [says("robot", "Hi")]}, "messages.0.role"),
    ({"messages": [says("user", {"type": "image", "path": str(demo.SCENE)})]}, "image_url"),
    ({"messages": [says("user", linked(str(demo.SCENE)))]}, "--allow-folder"),
    ({"messages": [says("user", linked(demo.SCENE.as_uri(), "video"))]}, "--allow-folder"),
    ({"messages": [says("user", linked(data_url(demo.SCENE.read_bytes()[:200])))]}, "Cannot read the image"),
    ({"messages": [says("user", linked(data_url(b"RIFF", "audio/wav"), "audio"))]}, "audio|sound"),
    ({"messages": [says("user", {"type": "input_audio", "input_audio": {"data": "UklGRg=="}})]}, "audio|sound"),
    ({"messages": [*DESCRIBE, says("tool", SCENE)]}, "role 'tool'"),
]


@pytest.mark.parametrize(("fields", "message"), REFUSED)
def test_a_bad_request_is_a_400_even_in_a_stream(create, fields, message):
    with pytest.raises(openai.BadRequestError, match=message) as refusal:
        create([says("user", "Hi")], stream=True, extra_body=fields)
    assert refusal.value.type == "invalid_request_error"


def test_no_url_is_fetched(create, server):
    with pytest.raises(openai.BadRequestError, match="--allow-urls"):
        create([says("user", linked(f"{server.url}/scene.png"))])
    assert server.requests == []


def test_the_guards(client, url):
    def status(body, **headers):
        code, answer = send(url, COMPLETIONS, body, **AUTHORIZED | headers)
        assert code == 200 or answer["error"].keys() == {"message", "type", "param", "code"}
        return code

    body = json.dumps({"messages": [says("user", "Hi")], "max_tokens": 1, "stop": None}).encode()
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key=KEY[:-1]).models.list()
    assert send(url, COMPLETIONS, body)[0] == 401
    assert [status(body, Host=host) for host in ("localhost:1", "[::1]:1", "127.0.0.1")] == [200] * 3
    assert [status(body, Host=host) for host in ("example.test", "localhost.example.test", "")] == [403] * 3
    assert status(body, **{"Content-Type": "text/plain"}) == 415
    assert status(b"\xef\xbb\xbf" + body + b"\r\n") == 200
    assert [status(bad) for bad in (body[:-1], b"[]", b"\xff", b"[" * 10_000)] == [400] * 4
    assert status(body.ljust(200_000)) == 200
    assert status(body.ljust(200_001)) == 413
    assert status(iter([body, b" " * 200_000])) == 413
    assert status(body, **{"Content-Length": str(10**12)}) == 413
    assert status(body.ljust(30_000_000), Connection="close") == 413  # as urllib sends it; not a broken pipe


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(create, url, stream):
    running = start_request(url, COMPLETIONS, ENDLESS | {"stream": stream}, **AUTHORIZED)
    wait_for_requests(url, 1)
    impatient = start_request(url, COMPLETIONS, ENDLESS | {"stream": stream}, **AUTHORIZED)
    wait_for_requests(url, 2)
    patient = start_request(url, COMPLETIONS, {"messages": DESCRIBE}, **AUTHORIZED)
    wait_for_requests(url, 3)
    with pytest.raises(openai.RateLimitError) as refusal:
        create(DESCRIBE)
    assert refusal.value.response.headers["Retry-After"] == "1"
    impatient.close()
    wait_for_requests(url, 2)
    running.close()
    assert finish_request(patient)[1]["choices"][0]["message"]["content"] == DESCRIPTION


def test_clients_at_once_each_get_their_own_answer(create):
    def answer(messages):
        return "".join(chunk.choices[0].delta.content or "" for chunk in create(messages, stream=True))

    with ThreadPoolExecutor(3) as clients:
        assert list(clients.map(answer, [DESCRIBE, COLOUR] * 3)) == [DESCRIPTION, "Blue."] * 3
