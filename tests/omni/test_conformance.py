"""Against the published layouts, log-probabilities recorded from vLLM 0.36 in float32, and transformers' own class."""

import json

import pytest
import torch
import transformers
from support import ROOT, assert_close, clip, omni_checkpoints, picture, published_file
from support.omni_checkpoints import IMAGE_PATCHES, STATISTICS, VLLM_TOWER, sound
from transformers import AutoModel, AutoModelForCausalLM, AutoProcessor
from transformers.initialization import no_init_weights

from nemotron_h_vl import NemotronH_Nano_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3
from nemotron_h_vl.layers.pruning import count_kept

VECTORS = json.loads((ROOT / "tests" / "data" / "omni_vectors.json").read_text())
LAYOUTS = [
    pytest.param(NemotronH_Nano_Omni_Reasoning_V3, "nano-omni", 7_349, 33_015_632_214, id="nano-omni"),
    pytest.param(
        NemotronH_Omni_Reasoning_V3, "super-vl", 43_079, 124_453_395_976, id="super-vl", marks=pytest.mark.slow
    ),
]


def shapes_of(model_class):
    with torch.device("meta"), no_init_weights():
        return {
            name: tuple(tensor.shape) for name, tensor in model_class(model_class.config_class()).state_dict().items()
        }


@pytest.mark.parametrize(("model_class", "name", "tensors", "values"), LAYOUTS)
def test_the_default_model_has_the_published_tensors(model_class, name, tensors, values):
    shapes = shapes_of(model_class)
    assert len(shapes) == tensors
    counted = [shape for name, shape in shapes.items() if not name.endswith("num_batches_tracked")]
    assert sum(torch.Size(shape).numel() for shape in counted) == values
    recipes = omni_checkpoints.tensor_recipes(model_class.config_class().to_dict())
    assert shapes == {name: shape for name, shape, _ in recipes}


@pytest.mark.parametrize(("model_class", "name", "tensors", "values"), LAYOUTS)
def test_the_defaults_are_the_values_of_the_reconstructed_config(model_class, name, tensors, values):
    read = model_class.config_class.from_pretrained(published_file("config.json", name))
    default = model_class.config_class()
    for key, value in default.llm_config.to_dict().items():
        assert key in ("dtype", "time_step_limit", "transformers_version") or getattr(read.llm_config, key) == value, (
            key
        )
    for key in ("sizes", "position_grid", "num_prefix_tokens"):
        assert getattr(read.vision_config, key) == getattr(default.vision_config, key)
    assert (read.sound_config is None) == (default.sound_config is None)
    assert read.video_pruning_rate == default.video_pruning_rate


@pytest.fixture(scope="module")
def recorded_model(tmp_path_factory):
    config = omni_checkpoints.nano_omni_config(VLLM_TOWER)
    return AutoModelForCausalLM.from_pretrained(
        omni_checkpoints.write_published(tmp_path_factory.mktemp("vllm"), config)
    )


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
def test_generate_agrees_with_vllm(recorded_model, processor, case):
    inputs = processor(
        text=case["prompt"],
        images=[picture(*image) for image in case.get("images", [])],
        videos=[clip(*video) for video in case.get("videos", [])],
        audio=[sound(*audio) for audio in case.get("audio", [])],
        fps=2,
        return_tensors="pt",
    )
    rate = case.get("video_pruning_rate", 0)
    length = inputs.input_ids.shape[1]
    pruned = 0
    if rate:
        ((frames, rows, columns),) = inputs.image_grid_thw.tolist()
        pruned = frames * rows * columns // 8 - count_kept(frames // 2, rows * columns // 4, rate)
    assert length - pruned == case["prompt_length"]

    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    output = recorded_model.generate(**inputs, video_pruning_rate=rate, **options)
    assert output.sequences[0, length:].tolist() == case["token_ids"]
    tokens, expected = torch.tensor(case["top_logprobs"], dtype=torch.float64).unbind(-1)
    assert_close(torch.cat(output.logits).log_softmax(-1).gather(1, tokens.long()), expected)


@pytest.fixture(scope="module")
def theirs(super_folder):
    if not hasattr(transformers, "NemotronH_Omni_Reasoning_V3"):
        pytest.skip("needs a release of transformers that has the model")
    config = transformers.NemotronH_Omni_Reasoning_V3_Config.from_pretrained(super_folder)
    model = transformers.NemotronH_Omni_Reasoning_V3.from_pretrained(super_folder, config=config)
    processor = transformers.NemotronH_Omni_Reasoning_V3Processor(
        transformers.NemotronH_Omni_Reasoning_V3ImageProcessor(**STATISTICS, **IMAGE_PATCHES),
        transformers.NemotronH_Omni_Reasoning_V3VideoProcessor(**STATISTICS, video_target_num_patches=24),
        transformers.PreTrainedTokenizerFast.from_pretrained(super_folder, pad_token="<unk>"),
        transformers.ParakeetFeatureExtractor(feature_size=128),
    )
    return model, processor


@pytest.mark.parametrize(
    ("prompt", "media", "rate"),
    [
        ("Only some text.", {}, 0),
        ("a <image> b <image> c", {"images": [picture(1, 400, 150), picture(2, 48, 176)]}, 0),
        ("a <video>\nb", {"videos": [clip(3, 96, 54, 5)]}, 0),
        ("a <video>\nb", {"videos": [clip(4, 96, 54, 8)]}, 0.5),
    ],
    ids=["text", "images", "video", "pruned"],
)
def test_super_vl_agrees_with_transformers(theirs, super_vl, prompt, media, rate):
    their_model, their_processor = theirs
    their_model.video_pruning_rate = their_model.config.video_pruning_rate = float(rate)
    if "videos" in media:
        count = len(media["videos"][0])
        media = media | {
            "video_metadata": [{"fps": 2, "frames_indices": list(range(count)), "total_num_frames": count}]
        }
    their_inputs = their_processor(text=prompt, **media, return_tensors="pt")
    inputs = AutoProcessor.from_pretrained(super_vl)(text=prompt, **media, return_tensors="pt")
    assert inputs.input_ids.tolist() == their_inputs.input_ids.tolist()
    model = AutoModel.from_pretrained(super_vl)
    assert type(model) is NemotronH_Omni_Reasoning_V3
    with torch.no_grad():
        compared = slice(-3 if rate else 0, None)  # theirs has no rows for the pruned positions
        want = their_model(**their_inputs).logits[:, compared]
        assert_close(model(**inputs, video_pruning_rate=rate).logits[:, compared], want)
