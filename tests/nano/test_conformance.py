"""Against log-probabilities recorded from vLLM 0.35 in float32."""

import json

import pytest
import torch
from support import ROOT, assert_close, checkpoints, clip, picture
from transformers import AutoModelForCausalLM

VECTORS = json.loads((ROOT / "tests" / "data" / "nano_vectors.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write_published(tmp_path_factory.mktemp("conformance"), checkpoints.conformance_config())


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["name"])
@pytest.mark.parametrize(
    ("device", "attention"), [("cpu", "sdpa"), ("cpu", "eager"), pytest.param("cuda", "sdpa", marks=pytest.mark.gpu)]
)
def test_generate_agrees_with_vllm(folder, processor, case, device, attention):
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention, device_map=device)
    images = [picture(**image) for image in case["images"]]
    videos = clip(**case["video"]) if "video" in case else None
    inputs = processor(images, case["prompt"], videos, max_num_tiles=case["max_num_tiles"], return_tensors="pt")
    if "video" in case:  # vLLM words a video in its own way
        text = case["prompt"].replace("<video>", case["video_text"]).replace("<image>", f"<img>{'<image>' * 4}</img>")
        inputs.update(processor.tokenizer(text, return_tensors="pt"))
        model.video_pruning_rate = case["video_pruning_rate"]
    prompt = inputs.input_ids[0].tolist()
    assert "video" in case or prompt == case["prompt_token_ids"]

    output = model.generate(**inputs.to(device), max_new_tokens=12, output_logits=True, return_dict_in_generate=True)
    assert output.sequences[0].tolist() == prompt + case["token_ids"]
    tokens, expected = torch.tensor(case["top_logprobs"], dtype=torch.float64).unbind(-1)
    assert_close(torch.cat(output.logits).log_softmax(-1).cpu().gather(1, tokens.long()), expected)
