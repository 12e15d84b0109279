"""`ask`, `chat`, `batch`, `serve`, `reference` and `export` with Omni and sound, held to `generate`."""

import base64
import io
import json

import pytest
import torch
from support import assert_close, chat_inputs, clip, data_url, encoded, picture, says
from support.omni_checkpoints import sound
from support.serving import COMPLETIONS, linked, send, serving
from support.sound_samples import write_sound
from transformers import AutoModel

from nemotron_h_vl.cli.main import main

SHORT = ["--max-new-tokens=4", "--device=cpu"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    write_sound(folder / "a.flac", [sound(0, 30_000), sound(1, 30_000)], 44_100)
    write_sound(folder / "b.wav", [sound(2, 16_000)], 16_000)
    write_sound(folder / "c.mkv", [sound(3, 16_000)], 16_000, clip(0, 96, 54, 4))
    picture(0, 190, 90).save(folder / "d.png")
    return folder


def part(path):
    return {"type": {".mkv": "video", ".png": "image"}.get(path.suffix, "audio"), "path": str(path)}


def greedy(model, processor, messages, **options):
    inputs = chat_inputs(processor, messages, enable_thinking=False, **options)
    return model.generate(**inputs, max_new_tokens=4)[0, inputs.input_ids.shape[1] :].tolist()


def test_ask_hears_a_file_and_a_videos_track(published, model, processor, files, capsys):
    paths = [files / name for name in ("a.flac", "c.mkv", "d.png")]
    flags = ["--use-audio-in-video", "--max-num-patches=16", "--json", *SHORT]
    main(["ask", "What?", *map(str, paths), f"--model={published}", *flags])
    printed = capsys.readouterr()
    want = greedy(
        model, processor, [says("user", *map(part, paths), "What?")], use_audio_in_video=True, max_num_patches=16
    )
    assert json.loads(printed.out)["answer"] == processor.decode(want).strip()
    assert "(1 image(s); 1 video(s), 4 frame(s); 2 sound(s), 1.7 s)" in printed.err


def test_chat_saves_its_sound_and_resumes(published, model, processor, files, tmp_path, monkeypatch, capsys):
    saved = tmp_path / "chat.json"
    monkeypatch.setattr("sys.stdin", io.StringIO(f"What?\n/save {saved}\n"))
    main(["chat", str(files / "a.flac"), f"--model={published}", *SHORT])
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("Again?\n"))
    main(["chat", f"--resume={saved}", f"--model={published}", "--json", *SHORT])
    messages = [says("user", part(files / "a.flac"), "What?")]
    messages += [says("assistant", processor.decode(greedy(model, processor, messages))), says("user", "Again?")]
    assert json.loads(capsys.readouterr().out)["answer"] == processor.decode(greedy(model, processor, messages)).strip()


def test_batch_answers_a_folder_and_a_model_that_does_not_hear_skips_its_sounds(
    published, super_vl, model, processor, files, tmp_path
):
    def answers(checkpoint):
        output = tmp_path / f"{checkpoint.name}.jsonl"
        main(["batch", "What?", str(files), f"--model={checkpoint}", f"--output={output}", *SHORT])
        return {row["source"]: row["answer"] for row in map(json.loads, output.read_text().splitlines())}

    want = {str(path): greedy(model, processor, [says("user", part(path), "What?")]) for path in files.iterdir()}
    assert answers(published) == {name: processor.decode(tokens).strip() for name, tokens in want.items()}
    assert answers(super_vl).keys() == {str(files / "c.mkv"), str(files / "d.png")}


def test_serve_takes_openais_sound_and_keeps_its_cache(model, processor, files):
    content = base64.b64encode((files / "b.wav").read_bytes()).decode()
    heard = {"type": "input_audio", "input_audio": {"data": content, "format": "wav"}}
    seen = linked(data_url(encoded(picture(0, 190, 90))), detail="low")
    fields = {
        "max_tokens": 4,
        "temperature": 0,
        "return_token_ids": True,
        "chat_template_kwargs": {"enable_thinking": False},
    }
    with serving(model, processor) as server:
        for question in ("What?", "Who?"):
            status, answer = send(
                server.url, COMPLETIONS, {"messages": [says("user", heard, seen, question)], **fields}
            )
            assert status == 200, answer
            messages = [says("user", part(files / "b.wav"), part(files / "d.png"), question)]
            assert answer["choices"][0]["token_ids"] == greedy(model, processor, messages)
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] > 30
        broken = {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}
        status, answer = send(server.url, COMPLETIONS, {"messages": [says("user", broken)], **fields})
        assert (status, answer["error"]["message"][:21]) == (400, "Cannot read the sound")


def test_reference_records_sound_and_counts_what_pruning_leaves(published, model, processor, files, tmp_path):
    messages = [says("user", *(part(files / name) for name in ("b.wav", "c.mkv", "d.png")), "What? /no_think")]
    (tmp_path / "cases.jsonl").write_text(json.dumps({"messages": messages}))
    main(["reference", str(tmp_path / "cases.jsonl"), str(tmp_path / "out.jsonl"), f"--model={published}", *SHORT])
    record = json.loads((tmp_path / "out.jsonl").read_text())
    assert record["token_ids"] == greedy(model, processor, messages)
    assert record["prompt_tokens"] == model(**chat_inputs(processor, messages)).past_key_values.lengths[0]
    assert record["request"]["messages"][0]["content"][0]["audio_url"]["url"].startswith("data:audio/")


@pytest.mark.filterwarnings("ignore:vLLM cannot serve this vision encoder")
def test_a_quantised_export_for_vllm_leaves_the_encoders_whole(published, model, processor, tmp_path):
    main(["export", str(published), str(tmp_path / "out"), "--quantize=fp8", "--for-vllm"])
    packed = AutoModel.from_pretrained(tmp_path / "out")
    heard = processor(audio=sound(0, 4000))
    assert_close(packed.extract_audio_feature(**heard), model.extract_audio_feature(**heard), 0)
    assert torch.float8_e4m3fn in {tensor.dtype for tensor in packed.state_dict().values()}
    assert (packed.config.for_vllm, packed.video_pruning_rate) == (True, 0)
    assert (
        "sound_encoder*" in json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]["ignore"]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["b.wav", "--model=demo"], "takes no audio"),
        (["d.png", "--model=demo", "--max-num-patches=16"], "--max-num-patches is not for Nemotron Nano 2 VL"),
        (["d.png", "--max-num-tiles=1"], "--max-num-tiles is not for Nemotron 3 Nano Omni"),
        (["b.wav", "--max-audio-seconds=0.5"], "Raise --max-audio-seconds"),
        (["../broken.mp3"], "Cannot read the sound '../broken.mp3'"),
    ],
)
def test_what_ask_refuses(published, files, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(files)
    (files.parent / "broken.mp3").write_bytes(bytes(100))
    assert main(["ask", "What?", f"--model={published}", *arguments]) == 1
    assert message in capsys.readouterr().err
