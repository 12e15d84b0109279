"""The `for_vllm` switch, and what vLLM and its tests need of a checkpoint. tests/with_vllm runs the real engine."""

import json
from fractions import Fraction

import pytest
import torch
import transformers
from support import ROOT, assert_close, chat_inputs, checkpoints, clip, picture, run_python, says
from support.video_samples import frame_numbers, write_video
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoProcessor, CLIPImageProcessor
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from nemotron_h_vl import NemotronH_Nano_VL_V2_Config, NemotronNanoVLV2Processor

VECTORS = json.loads((ROOT / "tests" / "data" / "nano_vectors.json").read_text())


@pytest.fixture
def switched(published):
    return AutoProcessor.from_pretrained(published, for_vllm=True)


def settings(config):
    return config.for_vllm, config.vision_config.align_corners, config.video_pruning_rate


def test_the_switch_alone_gives_vllms_recorded_results(tmp_path, switched):
    folder = checkpoints.write_published(tmp_path, checkpoints.make_config(vision={}))
    model = AutoModelForCausalLM.from_pretrained(folder, for_vllm=True)
    for case in (case for case in VECTORS["cases"] if "video" in case):
        images, video = [picture(**image) for image in case["images"]], clip(**case["video"])
        inputs = switched(images, case["prompt"], video, fps=2, return_tensors="pt")
        assert case["video_text"] + "\n" in switched.decode(inputs.input_ids[0])
        rate = {"video_pruning_rate": case["video_pruning_rate"] or None}
        output = model.generate(**inputs, **rate, max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
        assert output.sequences[0, -12:].tolist() == case["token_ids"]
        tokens, expected = torch.tensor(case["top_logprobs"], dtype=torch.float64).unbind(-1)
        assert_close(torch.cat(output.logits).log_softmax(-1).gather(1, tokens.long()), expected)


def test_the_switch_is_saved_and_a_rate_given_with_it_wins(published, switched, tmp_path):
    assert settings(AutoConfig.from_pretrained(published)) == (False, True, 0.7)
    assert settings(NemotronH_Nano_VL_V2_Config(for_vllm=True)) == (True, False, 0)
    AutoModel.from_pretrained(published, video_pruning_rate=0.5, for_vllm=True).save_pretrained(tmp_path)
    switched.save_pretrained(tmp_path)
    for options in ({}, {"for_vllm": True}):
        assert settings(AutoConfig.from_pretrained(tmp_path, **options)) == (True, False, 0.5)
        assert AutoProcessor.from_pretrained(tmp_path, **options).for_vllm
    assert settings(AutoModel.from_pretrained(tmp_path, for_vllm=False).config) == (False, True, 0.7)
    assert not AutoProcessor.from_pretrained(tmp_path, for_vllm=False).for_vllm
    pipe = transformers.pipeline("image-text-to-text", published, model_kwargs={"for_vllm": True}, device="cpu")
    assert (settings(pipe.model.config), pipe.processor.for_vllm) == ((True, False, 0), True)


def test_a_wrong_use_of_the_switch_is_refused(published):
    for auto in (AutoModel, NemotronNanoVLV2Processor):
        with pytest.raises(ValueError, match="for_vllm must be True or False, not 'no'"):
            auto.from_pretrained(published, for_vllm="no")
    with pytest.raises(ValueError, match="rules out align_corners=True"):
        AutoModel.from_pretrained(published, vision_config={"align_corners": True}, for_vllm=True)


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({}, [index * 59 // 31 for index in range(32)]),
        ({"num_frames": 4}, [0, 19, 39, 59]),
        ({"fps": 1.9}, [0, 29, 59]),
        ({"fps": 0.1}, [0]),
        ({"fps": 10, "num_frames": 2}, [0, 59]),
        ({"max_frames": 2}, [0, 59]),
    ],
)
def test_a_file_is_sampled_and_timed_as_by_vllm(switched, tmp_path, options, numbers):
    inputs = switched(text="<video>", videos=write_video(tmp_path / "a.mp4", 60, Fraction(30000, 1001)), **options)
    assert frame_numbers(inputs.pixel_values_videos) == numbers
    lines = [f"Frame {j} sampled at {33 * n / 1000:.2f} seconds: <img></img>" for j, n in enumerate(numbers, 1)]
    assert switched.decode(inputs.input_ids[0]).replace("<video>", "") == "\n".join(lines)


def test_labels_are_tokenised_apart_and_no_token_is_added(switched):
    named = {"bos_token": "<s>", "unk_token": "<unk>"}
    tokenizer = transformers.TokenizersBackend(tokenizer_object=checkpoints.make_merging_tokenizer(), **named)
    processor, frames = NemotronNanoVLV2Processor(switched.image_processor, tokenizer), clip(0, 8, 8, 1)
    pieces = ("See ", "Frame 1: ", f"<img>{'<video>' * 4}</img>")
    apart = [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
    assert apart != tokenizer.encode("".join(pieces), add_special_tokens=False)
    assert processor(text="See <video>", videos=frames).input_ids == [apart]
    chat = chat_inputs(processor, [says("user", {"type": "video", "video": frames}, "<image>")])
    assert "User\nFrame 1: <img><video><video><video><video></img>\n<image>\n" in processor.decode(chat.input_ids[0])


def test_both_towers_are_saved_with_the_dtype_that_the_weights_have(published, tmp_path):
    AutoModel.from_pretrained(published).to(torch.bfloat16).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert [part["dtype"] for part in (saved, saved["llm_config"], saved["vision_config"])] == ["bfloat16"] * 3
    assert AutoConfig.from_pretrained(published).text_config.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stop", [{}, {"eos_token_id": 5}, {"stop_strings": ["<|end|>"]}])
def test_the_calls_of_vllms_hf_runner(published, processor, dtype, stop):
    model = AutoModelForCausalLM.from_pretrained(published, dtype=dtype, revision=None, trust_remote_code=True)
    media = {"images": [picture(0, 150, 70)], "videos": [clip(0, 40, 30, 4)]}
    inputs = processor(text="<image><video>?", **media, return_tensors="pt", add_special_tokens=False).to(dtype=dtype)
    output = model.generate(
        **{name: value.to("cpu") for name, value in inputs.items()},
        **stop,
        use_cache=True,
        do_sample=False,
        max_new_tokens=4,
        output_hidden_states=True,
        output_logits=True,
        return_dict_in_generate=True,
        tokenizer=processor.tokenizer,
    )
    last = torch.stack([step[-1][0][-1] for step in output.hidden_states])
    rebuilt = (last @ model.get_output_embeddings().weight.T).float().log_softmax(1)
    assert_close(rebuilt, torch.cat(output.logits).log_softmax(1), 1e-4 if dtype == torch.float32 else 0.07)
    assert output.sequences.shape[1] == inputs.input_ids.shape[1] + 4
    assert processor.batch_decode(output.sequences)[0].startswith("<img>")


TOWER_TEST = """
import sys, torch, transformers
sys.modules["nemotron_h_vl"] = None
config = transformers.AutoConfig.from_pretrained("tower", trust_remote_code=True)
config.args["dtype"] = torch.float32
tower = transformers.AutoModel.from_pretrained("tower", config=config, dtype=torch.float32, trust_remote_code=True)
pixels = torch.load("pixels.pt")
summary, features = tower(pixels)
external = tower(tower.make_preprocessor_external()(pixels))
torch.save((summary, features, external[1], tower.min_resolution_step, tower.state_dict()), "results.pt")
"""


@torch.no_grad()
@pytest.mark.slow
def test_the_tower_stands_alone_as_remote_code_and_normalises_until_told_not_to(model, tmp_path):
    model.vision_model.save_pretrained(tmp_path / "tower")
    pixels = CLIPImageProcessor.from_pretrained(tmp_path / "tower")(
        picture(0, 96, 48), return_tensors="pt"
    ).pixel_values
    assert_close(pixels[0, :, 5, 90], torch.tensor(picture(0, 96, 48).getpixel((90, 5))) / 255)
    torch.save(pixels, tmp_path / "pixels.pt")
    run_python("-c", TOWER_TEST, cwd=tmp_path)

    summary, features, external, step, state = torch.load(tmp_path / "results.pt")
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD))
    want = model.vision_model((pixels - mean) / std)
    torch.testing.assert_close((summary, features, external), (*want, want.features))
    assert (features.shape, step) == ((1, 18, 32), 16)
    assert {f"vision_model.{name}" for name in state} == {name for name in model.state_dict() if "radio" in name}


@pytest.mark.parametrize(
    "pixels", [torch.zeros(1, 3, 40, 48), torch.zeros(3, 48, 48), torch.zeros(1, 3, 16, 16).byte()]
)
def test_the_tower_refuses_other_input(model, pixels):
    with pytest.raises(ValueError, match=r"floats of shape .* multiples of 16"):
        model.vision_model(pixels)
