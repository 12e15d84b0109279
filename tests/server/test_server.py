"""What needs other settings, or a look inside: the server in a thread, on the tiny model with seeded weights."""

import json
import socket
import threading

import pytest
import torch
from support import chat_inputs, clip, count_calls, data_url, encoded, picture, says
from support.dictation import dictated
from support.serving import (
    COMPLETIONS,
    PATIENCE,
    finish_request,
    linked,
    send,
    serving,
    start_request,
    wait_for_requests,
)
from support.video_samples import write_video

from nemotron_h_vl.chat.media_decoder import MediaDecoder
from nemotron_h_vl.cli.arguments import parse_arguments
from nemotron_h_vl.cli.main import main
from nemotron_h_vl.layers.pruning import count_kept
from nemotron_h_vl.server import engine

SHORT = {"max_tokens": 4, "return_token_ids": True}


def image(seed, **more):
    return linked(data_url(encoded(picture(seed, 130, 60))), **more)


def complete(server, *messages, **fields):
    status, answer = send(server.url, COMPLETIONS, {"messages": messages} | SHORT | fields)
    assert status == 200, answer
    return answer


def refusal(server, *messages, **fields):
    status, answer = send(server.url, COMPLETIONS, {"messages": messages} | SHORT | fields)
    return status, answer["error"]


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def assert_as_generate(answer, model, processor, messages, video_pruning_rate=None, **options):
    inputs = chat_inputs(processor, messages, **options)
    tokens = model.generate(**inputs, max_new_tokens=4, video_pruning_rate=video_pruning_rate)[0].tolist()
    assert answer["prompt_token_ids"] + answer["choices"][0]["token_ids"] == tokens


def test_a_file_that_is_sent_again_is_neither_decoded_nor_encoded_again(model, processor, monkeypatch):
    encoded_tiles = count_calls(model.vision_model)
    results = []
    decode = MediaDecoder.decode
    monkeypatch.setattr(MediaDecoder, "decode", lambda *args: results.append(decode(*args)) or results[-1])
    with serving(model, processor) as server:
        complete(server, says("user", image(0), "A"))
        complete(server, says("user", image(0), "B"))
        assert results[1][0] is results[0][0]
        assert len(encoded_tiles) == 1
        answer = complete(server, says("user", image(0, detail="low"), "B"))
        assert "all images or none" in refusal(server, says("user", image(0, detail="low"), image(1)))[1]["message"]
    assert_as_generate(answer, model, processor, [says("user", image(0), "B")], max_num_tiles=1)


def test_the_caches_keep_to_their_bound_and_the_oldest_go(model, processor):
    def ask(server, seed):
        return cached(complete(server, says("user", image(seed), "A")))

    with serving(model, processor) as server:
        ask(server, 0)
        one_conversation = send(server.url, "/health")[1]["cache_bytes"]
    with torch.no_grad():
        inputs = chat_inputs(processor, [says("user", image(0), "A")])
        layers = model(**inputs, use_cache=True).past_key_values.layers
    one_cache = sum(tensor.nbytes for layer in layers for tensor in layer.tensors.values())
    assert one_conversation == pytest.approx(2 * one_cache + inputs.pixel_values.nbytes, rel=0.2)

    bound = int(2.1 * one_conversation)
    with serving(model, processor, max_cache_bytes=bound) as server:
        assert [ask(server, seed) > 0 for seed in (0, 1, 0, 2, 0, 3, 0, 1)] == [0, 0, 1, 0, 1, 0, 1, 0]
        complete(server, says("user", *map(image, range(10, 30))))  # too large to keep, so it displaces nothing
        assert ask(server, 0) > 0
        assert send(server.url, "/health")[1]["cache_bytes"] <= bound
    with serving(model, processor, max_cache_bytes=0) as server:
        assert [ask(server, 0), ask(server, 0)] == [0, 0]


def test_a_pruned_video_counts_as_in_vllm(model, processor, tmp_path):
    write_video(tmp_path / "clip.mp4", list(clip(0, 64, 64, 6)), rate=2)
    video = linked(data_url((tmp_path / "clip.mp4").read_bytes(), "video/mp4"), "video")
    with serving(model, processor, video_pruning_rate=0.5, processor_options={"fps": 1}) as server:
        complete(server, says("user", video, "A"), mm_processor_kwargs={"num_frames": 4})
        answer = complete(server, says("user", video, "B"), mm_processor_kwargs={"num_frames": 4})
    assert_as_generate(answer, model, processor, [says("user", video, "B")], 0.5, num_frames=4)
    pruned = 4 * model.num_image_token - count_kept(4, model.num_image_token, 0.5)
    assert 0 < cached(answer) < answer["usage"]["prompt_tokens"] == len(answer["prompt_token_ids"]) - pruned


def test_no_system_message_is_lost_and_results_follow_their_calls(model, processor):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": '{"x":1}'}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name * 3} for name in "ba"]
    messages = [says("user", "Hi"), says("system", "One."), {"role": "assistant", "tool_calls": calls}, *results]
    with serving(model, processor) as server:
        prompt = processor.decode(complete(server, *messages, says("developer", "Two."))["prompt_token_ids"])
    assert "System\nOne.\n\nTwo.\n" in prompt
    assert '{"name": "b", "arguments": {"x": 1}}' in prompt
    assert "[aaa, bbb]" in prompt


def test_calls_are_read_only_if_there_are_tools_and_bytes_add_up_to_characters(model, processor, monkeypatch):
    text = '猫 <TOOLCALL>[{"name": "f", "arguments": {"x": "é"}}]</TOOLCALL><SPECIAL_12>'
    monkeypatch.setattr(engine, "penalties", lambda *_: dictated(processor, text)["logits_processor"])
    tools = [{"type": "function", "function": {"name": "f"}}]
    with serving(model, processor) as server:
        (called,) = complete(server, says("user", "Hi"), tools=tools, max_tokens=99, logprobs=True)["choices"]
        (plain,) = complete(server, says("user", "Hi"), max_tokens=99)["choices"]
    assert (called["message"]["content"], called["finish_reason"]) == ("猫", "tool_calls")
    assert called["message"]["tool_calls"][0]["function"] == {"name": "f", "arguments": '{"x": "é"}'}
    assert b"".join(bytes(entry["bytes"]) for entry in called["logprobs"]["content"]).decode() == text
    assert plain["message"]["content"] == text.removesuffix("<SPECIAL_12>")


def test_flags_allow_a_folder_urls_and_a_host_and_nothing_else(model, processor, tmp_path, server):
    folder = tmp_path / "my pictures"
    folder.mkdir()
    picture(0, 60, 60).save(tmp_path / "outside.png")
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    inside = folder / "é.png"
    with serving(model, processor, allowed_folders=[folder], allowed_hosts=["My.test"]) as ours:
        for seed, name in enumerate([str(inside), inside.as_uri(), str(inside)]):  # the file changes each time
            picture(seed, 60, 60).save(inside)
            answer = complete(ours, says("user", linked(name)))
            assert cached(answer) == 0
            assert_as_generate(answer, model, processor, [says("user", linked(str(inside)))])
        for path in (folder / "../outside.png", folder / "link.png", folder, folder / "absent.png", "x" * 5000):
            assert "not a file in an allowed" in refusal(ours, says("user", linked(str(path), "video")))[1]["message"]
        assert refusal(ours, says("user", linked(f"{server.url}/outside.png")))[0] == 400
        assert [send(ours.url, "/health", Host=host)[0] for host in ("my.test:80", "other.test")] == [200, 403]
    assert server.requests == []
    with serving(model, processor, allow_urls=True) as ours:
        complete(ours, says("user", linked(f"{server.url}/outside.png")))
        assert refusal(ours, says("user", linked(str(inside))))[0] == 400
    assert server.requests == ["/outside.png"]


def test_a_client_that_leaves_during_the_prompt_stops_it_at_the_next_layer(model, processor):
    entered, left = threading.Event(), threading.Event()
    first, second, *_ = model.language_model.backbone.layers
    first.register_forward_hook(lambda *_: entered.set() or (left.wait(PATIENCE) and None))
    lengths = []
    second.register_forward_hook(lambda _, args, output: lengths.append(args[0].shape[1]))
    with serving(model, processor) as server:
        connection = start_request(server.url, COMPLETIONS, {"messages": [says("user", "a" * 200)]})
        assert entered.wait(PATIENCE)
        connection.close()
        wait_for_requests(server.url, 0)
        left.set()
        complete(server, says("user", "Hi"))
    assert 0 < max(lengths) < 200
    assert not second._forward_pre_hooks


def fail_once(module, error, after_calls=0):
    calls = iter(range(after_calls))

    def hook(*_):
        if next(calls, None) is None:
            handle.remove()
            raise error

    handle = module.register_forward_hook(hook)


def test_a_failure_harms_no_other_request(model, processor):
    layer = model.language_model.backbone.layers[1]
    first = [says("user", image(0), "A")]
    follow_up = [*first, says("assistant", "B"), says("user", "C")]
    with serving(model, processor, processor_options={"max_prompt_tokens": 500}) as server:
        complete(server, *first)
        fail_once(layer, RuntimeError("a secret"))  # halfway through changing a cache
        status, error = refusal(server, *follow_up)
        assert (status, error["type"], "secret" in error["message"]) == (500, "server_error", False)
        answer = complete(server, *follow_up)
        assert cached(answer) > 0
        assert_as_generate(answer, model, processor, follow_up)

        fail_once(layer, RuntimeError(), after_calls=2)
        response = start_request(server.url, COMPLETIONS, {"messages": follow_up, "stream": True}).getresponse()
        assert json.loads(response.read().split(b"data: ")[-1])["error"]["type"] == "server_error"

        assert refusal(server, says("user", "a" * 501))[1]["code"] == "context_length_exceeded"
        fail_once(layer, torch.OutOfMemoryError("CUDA out of memory"))
        assert refusal(server, *follow_up)[0] == 503
        assert cached(complete(server, *follow_up)) == 0


def test_shutting_down_answers_those_who_wait(model, processor):
    endless = {"messages": [says("user", "Hi")], "min_tokens": 16_000}
    with serving(model, processor) as server:
        connections = [start_request(server.url, COMPLETIONS, endless) for _ in range(2)]
        wait_for_requests(server.url, 2)
    assert [finish_request(connection)[0] for connection in connections] == [503, 503]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host=0.0.0.0"], "needs --api-key"),
        (["--host="], "needs --api-key"),
        (["--api-key="], "is empty"),
        (["--allow-folder="], "not a folder"),
        (["--port=70000"], "65535"),
    ],
)
def test_unsafe_or_wrong_flags_are_refused(flags, message, capsys, monkeypatch):
    monkeypatch.delenv("NEMOTRON_H_VL_API_KEY", raising=False)
    with pytest.raises(SystemExit):
        parse_arguments(["serve", *flags])
    assert message in capsys.readouterr().err


def test_another_host_takes_a_key_from_the_environment_or_an_explicit_flag(monkeypatch):
    monkeypatch.setenv("NEMOTRON_H_VL_API_KEY", "key\r\n")
    assert parse_arguments(["serve", "--host=0.0.0.0"]).api_key == "key"
    assert parse_arguments(["serve", "--host=0.0.0.0", "--no-api-key"]).api_key is None
    assert parse_arguments(["serve"]).host == "127.0.0.1"


def test_flags_that_would_fail_every_request_are_refused_at_the_start(capsys):
    assert main(["serve", "--model=demo", "--port=0", "--num-frames=9", "--max-frames=8"]) == 1
    assert "--max-frames" in capsys.readouterr().err


def test_a_port_in_use_is_reported_before_the_model_is_opened(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--model=absent", f"--port={taken.getsockname()[1]}"]) == 1
    assert "Change --port" in capsys.readouterr().err
