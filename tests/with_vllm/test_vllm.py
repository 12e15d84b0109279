"""Against real vLLM, on checkpoints that this code saved: `make test-vllm`. Each figure is printed."""

import json
import shutil
from fractions import Fraction

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from support import checkpoints, clip, picture, says
from support.video_samples import frame_numbers, write_video
from transformers import AutoModel, AutoProcessor

from nemotron_h_vl.cli.compare import judge
from nemotron_h_vl.cli.logprob_client import read_answer
from nemotron_h_vl.cli.main import main

IMAGE, VIDEO = (checkpoints.VOCABULARY[token] for token in ("<image>", "<video>"))
CHECKPOINT_TILES, CHECKPOINT_RATE = 6, 0.7
WIDE, TALL = picture(1, 500, 400), picture(2, 70, 200)
CLIP = (clip(5, 96, 80, 5), {"fps": 30, "frames_indices": [0, 14, 29, 44, 59]})
SHORT_CLIP = (clip(6, 64, 64, 3), {"fps": 23.976, "frames_indices": [0, 700, 1439]})
CASES = {
    "text": {"text": "Say something."},
    "one image": {"text": "<s><image>\nDescribe.", "images": [WIDE]},
    "several images": {"text": "<image 1><image> <image 2><image>\nCompare.", "images": [TALL, WIDE]},
    "video": {"text": "See <video>\nWhat happens?", "videos": [CLIP]},
    "image and two videos": {"text": "<image>\n<video>\n<video>?", "images": [TALL], "videos": [CLIP, SHORT_CLIP]},
    "two tiles": {"text": "<image><image>\nCompare.", "images": [TALL, WIDE], "max_num_tiles": 2},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """One model with vLLM's smallest vision encoder, saved in each way."""
    root = tmp_path_factory.mktemp("checkpoints")
    source = checkpoints.write_published(root / "source", checkpoints.make_config({}, vocab_size=267))
    checkpoints.make_merging_tokenizer().save(str(source / "tokenizer.json"))
    model = AutoModel.from_pretrained(source, for_vllm=True)
    processor = AutoProcessor.from_pretrained(source, for_vllm=True)

    def save(name):
        model.save_pretrained(root / name)
        processor.save_pretrained(root / name)

    save("saved")
    model.vision_model.save_pretrained(root / "vision encoder")
    model.video_pruning_rate, processor.max_num_tiles = CHECKPOINT_RATE, CHECKPOINT_TILES
    save("with defaults")
    model.to(torch.bfloat16)
    model.video_pruning_rate, processor.max_num_tiles = 0, 12
    save("bfloat16")

    torch.manual_seed(0)
    lora = LoraConfig(target_modules=["in_proj", "out_proj", "up_proj", "q_proj"], init_lora_weights=False)
    get_peft_model(AutoModel.from_pretrained(source), lora).save_pretrained(root / "adapter")
    assert main(["export", str(source), str(root / "exported"), "--for-vllm"]) == 0
    assert main(["export", str(source), str(root / "merged"), "--for-vllm", f"--adapter={root / 'adapter'}"]) == 0
    return root


def as_request(text, images=(), videos=(), **options):
    videos = [(frames, facts | {"do_sample_frames": False}) for frames, facts in videos]
    media = {kind: list(items) for kind, items in (("image", images), ("video", videos)) if items}
    return {"prompt": text, "multi_modal_data": media, "mm_processor_kwargs": options}


def ask(vllm, folder, cases=CASES, **engine):
    requests = {name: as_request(**case) for name, case in cases.items()}
    return vllm.call("generate", model=str(folder), requests=requests, **engine)


def largest_gap(folder, answers, max_num_tiles=12, video_pruning_rate=0.0, **loading):
    """Holds prompts and greedy tokens to ours, and returns the largest difference in a top-5 log-probability."""
    model = AutoModel.from_pretrained(folder, video_pruning_rate=video_pruning_rate, **loading)
    processor, gaps, lengths = AutoProcessor.from_pretrained(folder, max_num_tiles=max_num_tiles), [], []
    model.language_model.backbone.layers[0].register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    for name, case in CASES.items():
        frames, facts = zip(*case["videos"], strict=True) if "videos" in case else (None, None)
        inputs, theirs = (
            processor(**case | {"videos": frames}, video_metadata=facts, return_tensors="pt"),
            answers[name],
        )
        lengths.clear()
        output = model.generate(**inputs, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
        assert len(theirs["prompt"]) == lengths[0], name
        if not (frames and video_pruning_rate):
            assert theirs["prompt"] == inputs.input_ids.masked_fill(inputs.input_ids == VIDEO, IMAGE)[0].tolist(), name
        assert theirs["tokens"] == output.sequences[0, -12:].tolist(), name
        for ours, top in zip(torch.cat(output.logits).log_softmax(1), theirs["top"], strict=True):
            gaps += [abs(ours[token].item() - logprob) for token, logprob in top.items()]
    return torch.tensor(gaps).max().item()


def image_tokens(answers, name):
    return answers[name]["prompt"].count(IMAGE)


def test_vllms_environment_lacks_this_package(vllm):
    assert not {"nemotron-h-vl", "timm"} & set(vllm.call("installed_packages"))


def test_a_saved_model_and_its_vision_encoder(vllm, folders, show):
    encoder, generator = AutoModel.from_pretrained(folders / "vision encoder"), torch.Generator().manual_seed(0)
    pixels = [torch.rand(2, 3, *size, generator=generator) for size in ((64, 64), (96, 160), (208, 48))]
    with torch.no_grad():
        ours = [tuple(encoder(each)) for each in pixels]
    normalize = encoder.make_preprocessor_external()
    answers = ask(
        vllm, folders / "saved", vision_encoder={"weights": encoder.state_dict(), "inputs": [*map(normalize, pixels)]}
    )

    show(f"saved: log-probabilities within {(gap := largest_gap(folders / 'saved', answers)):.1e}")
    assert gap < 1e-4
    pairs = [pair for both in zip(ours, answers["vision encoder"], strict=True) for pair in zip(*both, strict=True)]
    show(f"vision encoder: within {max((a - b).abs().max() for a, b in pairs):.1e}")
    torch.testing.assert_close(answers["vision encoder"], ours, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("name", "tiles", "rate"), [("exported", 3, 0.5), ("merged", 24, 0.0)])
def test_exports_with_the_engines_tile_limit_and_pruning(vllm, folders, show, name, tiles, rate):
    answers = ask(vllm, folders / name, mm_processor_kwargs={"max_num_tiles": tiles}, video_pruning_rate=rate)
    gap = largest_gap(folders / name, answers, tiles, rate)
    counts = [image_tokens(answers, case) for case in ("several images", "two tiles", "profiling image")]
    show(f"{name}, {tiles} tiles, rate {rate}: within {gap:.1e}; images, request's 2 tiles, profiling: {counts} tokens")
    assert gap < 1e-4
    processor = AutoProcessor.from_pretrained(folders / name, max_num_tiles=tiles)
    both = [sum(processor.count_image_tokens(*image.size, limit) for image in (TALL, WIDE)) for limit in (tiles, 2, 12)]
    assert counts == [*both[:2], processor.count_image_tokens(*processor.largest_image_size())]
    assert len(set(both)) == 3


def test_the_override_of_vllms_own_test_registry(vllm, folders):
    overrides = {"text_config": {"num_hidden_layers": 2, "hybrid_override_pattern": "M*"}}
    answers = ask(vllm, folders / "saved", {"text": CASES["text"]}, hf_overrides=overrides, load_format="dummy")
    assert answers["text"]["tokens"]


def test_video_files_are_sampled_and_timed_as_the_server_does(vllm, folders, tmp_path):
    uneven = [40 * index + 15 * (index % 3 == 1) for index in range(70)]
    files = [
        write_video(tmp_path / "ntsc.mp4", 100, Fraction(30000, 1001)),
        write_video(tmp_path / "short.mov", 7, 24),
        write_video(tmp_path / "uneven.mp4", 70, 25, uneven),
        write_video(tmp_path / "a.webm", 45, 60),
        write_video(tmp_path / "a.mkv", 61, 25),
        write_video(tmp_path / "a.avi", 50, 15),
    ]
    choices = ({}, {"num_frames": 5}, {"num_frames": 60}, {"fps": 2}, {"fps": 25}, {"fps": 3, "num_frames": 4})
    cases = [(str(file), options) for file in files for options in choices]
    processor = AutoProcessor.from_pretrained(folders / "saved")
    for (file, options), (frames, numbers, fps) in zip(cases, vllm.call("read_videos", cases=cases), strict=True):
        ours = processor(text="<video>", videos=file, **options)
        theirs = processor(text="<video>", videos=frames, video_metadata={"fps": fps, "frames_indices": numbers})
        assert frame_numbers(ours.pixel_values_videos) == frame_numbers(theirs.pixel_values_videos), (file, options)
        assert processor.decode(ours.input_ids[0]) == processor.decode(theirs.input_ids[0]), (file, options)


@pytest.fixture(scope="module")
def reference(folders):
    WIDE.save(folders / "wide.png")
    TALL.save(folders / "tall.png")
    write_video(folders / "clip.mp4", list(clip(5, 96, 80, 40)), rate=30)
    wide, tall = ({"type": "image", "path": f"{name}.png"} for name in ("wide", "tall"))
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": "sky"}'}}
    chats = {
        "text": [{"role": "system", "content": "/think"}, {"role": "user", "content": "Say something."}],
        "PNG": [says("user", wide, "Describe.")],
        "two PNGs": [says("user", "Compare ", tall, wide, "these."), says("assistant", "No."), says("user", "Do.")],
        "MP4": [says("user", {"type": "video", "path": "clip.mp4"}, "What happens?")],
    }
    cases = [{"name": name, "messages": messages} for name, messages in chats.items()]
    result = {"role": "tool", "tool_call_id": "1", "content": "Blue."}
    messages = [says("user", "Look."), {"role": "assistant", "content": None, "tool_calls": [call]}, result]
    tool = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
    cases.append({"name": "tools", "messages": messages, "tools": [{"type": "function", "function": tool}]})
    (folders / "cases.jsonl").write_text("\n".join(map(json.dumps, cases)))
    files = [str(folders / name) for name in ("cases.jsonl", "reference.jsonl")]
    assert main(["reference", *files, f"--model={folders / 'bfloat16'}", "--max-new-tokens=24"]) == 0
    return folders / "reference.jsonl"


def test_compare_passes_on_the_stock_server(vllm, folders, reference, show, capsys):
    records = [json.loads(line) for line in reference.read_text().splitlines()]
    with vllm.serve(folders / "bfloat16") as url:
        status = main(["compare", str(reference), url])
        completions = vllm.call("ask_through_openai", url=url, requests=[record["request"] for record in records])
    show(f"bfloat16 server:\n{capsys.readouterr().out}")
    assert status == 0
    for record, completion in zip(records, completions, strict=True):
        assert completion["prompt_token_ids"]
        assert judge(record, read_answer(completion), torch.inf).passes


def test_compare_fails_by_the_top_5_rule_alone_when_one_tensor_is_changed(vllm, folders, reference, show, capsys):
    changed = shutil.copytree(folders / "bfloat16", vllm.scratch / "changed")
    weights = load_file(changed / "model.safetensors")
    weights["mlp1.3.weight"] = weights["mlp1.3.weight"].flip(0)
    save_file(weights, changed / "model.safetensors", {"format": "pt"})
    with vllm.serve(changed) as url:
        statuses = [main(["compare", str(reference), url, *flags]) for flags in (["--tolerance=inf"], [])]
    show(f"changed projector:\n{(output := capsys.readouterr().out)}")
    assert statuses == [1, 1]
    assert output.count("ok    text") == 2


@pytest.mark.parametrize(
    ("engine", "variables", "tiles", "rate"),
    [
        ({}, {}, CHECKPOINT_TILES, CHECKPOINT_RATE),
        ({"mm_processor_kwargs": {"max_num_tiles": 3}, "video_pruning_rate": 0.0}, {}, 3, 0.0),
        ({}, {"NEMOTRON_H_VL_NO_DEFAULTS": "1"}, 12, 0.0),
    ],
    ids=["defaults", "overridden", "opted out"],
)
def test_the_plugin(vllm, folders, plugin, show, engine, variables, tiles, rate):
    answers = ask(vllm, folders / "with defaults", variables=plugin | variables, **engine)
    counts = [image_tokens(answers, case) for case in ("several images", "two tiles", "video")]
    show(f"plugin with {engine | variables}: images, request's 2 tiles, video: {counts} tokens")
    assert largest_gap(folders / "with defaults", answers, tiles, rate) < 1e-4
    assert ("the checkpoint's max_num_tiles=6 and video_pruning_rate=0.7" in vllm.log) == (not engine and not variables)
    assert "may not work" not in vllm.log


def test_the_plugin_in_a_server(vllm, folders, plugin, reference, capsys):
    served = shutil.copytree(folders / "bfloat16", vllm.scratch / "served")
    AutoProcessor.from_pretrained(served, max_num_tiles=CHECKPOINT_TILES).save_pretrained(served)
    AutoModel.from_pretrained(served, video_pruning_rate=CHECKPOINT_RATE).config.save_pretrained(served)
    cases = (folders / "cases.jsonl").read_text().splitlines()
    (path := folders / "more.jsonl").write_text(f'{cases[1]}\n{cases[3]}\n{cases[1][:-1]}, "max_num_tiles": 2}}')
    assert main(["reference", str(path), str(served / "own.jsonl"), f"--model={served}", "--max-new-tokens=1"]) == 0
    with vllm.serve(served, "--trust-request-mm-kwargs", variables=plugin) as url:
        assert main(["compare", str(served / "own.jsonl"), url, "--tolerance=inf"]) == 0
