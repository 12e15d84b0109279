"""Parse against log-probabilities recorded from vLLM 0.35 in float32, and against the published files."""

import json

import pytest
import torch
from support import ROOT, assert_close, parse_checkpoints, picture, published_file
from transformers import AutoModel, AutoProcessor, GenerationConfig

from nemotron_h_vl import NemotronParseConfig, NemotronParseImageProcessor, RadioMBartPrefixForCausalLM

CASES, DRAFTS = (
    {case["name"]: case for case in json.loads((ROOT / "tests" / "data" / f"{name}.json").read_text())["cases"]}
    for name in ("parse_vectors", "parse_draft_vectors")
)
SETTINGS = [("cpu", "sdpa"), ("cpu", "eager"), pytest.param("cuda", "sdpa", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return parse_checkpoints.write_published(tmp_path_factory.mktemp("parse"), parse_checkpoints.conformance_config())


def assert_recorded(logits, top_logprobs):
    tokens, expected = torch.tensor(top_logprobs, dtype=torch.float64).unbind(-1)
    assert_close(logits.log_softmax(-1).cpu().gather(1, tokens.long()), expected)


@pytest.mark.parametrize(("device", "attention"), SETTINGS)
def test_generate_and_the_draft_head_agree_with_vllm(folder, device, attention):
    model = AutoModel.from_pretrained(folder, attn_implementation=attention, device_map=device)
    processor, heads = AutoProcessor.from_pretrained(folder), []
    model.lm_head.register_forward_hook(lambda _, __, logits: heads.append(logits[0]))
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True} | parse_checkpoints.PLAIN
    for name, case in CASES.items():
        inputs = processor(picture(**case["image"]), case["prompt"], return_tensors="pt").to(device)
        assert len(inputs.pixel_values) // 4 + 1 == case["visual_rows"]
        for use_mtp in (False, True):
            heads.clear()
            output = model.generate(**inputs, **options, use_mtp=use_mtp)
            assert output.sequences[0, -12:].tolist() == case["token_ids"]
            assert_recorded(torch.cat(output.logits), case["top_logprobs"])
        # After the prompt, the head runs on a draft's state and then on the pair that checks it.
        assert_recorded(torch.cat(heads[1::2]), DRAFTS[name]["draft_top_logprobs"][:11])


def test_the_published_config_gives_exactly_the_published_tensors():
    path = published_file("config.json", "parse-3.5")
    header = json.loads(path.with_name("safetensors_header.json").read_text())
    published = {name: (entry["shape"], entry["dtype"] == "I64") for name, entry in header.items() if "shape" in entry}
    for config in (NemotronParseConfig.from_pretrained(path.parent), NemotronParseConfig()):
        with torch.device("meta"):
            model = RadioMBartPrefixForCausalLM(config)
        tensors = model.state_dict()
        del tensors["lm_head.weight"]
        assert model.lm_head.weight is model.decoder.embed_tokens.weight
        assert {name: (list(x.shape), x.dtype == torch.int64) for name, x in tensors.items()} == published
        assert len(published) == 510

    theirs, ours = GenerationConfig.from_pretrained(path.parent), model.generation_config
    for name in ("max_new_tokens", "repetition_penalty", "forced_eos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(ours, name) == getattr(theirs, name)
    theirs, ours = (
        NemotronParseImageProcessor.from_pretrained(path.parent).to_dict(),
        NemotronParseImageProcessor().to_dict(),
    )
    assert ours.items() <= theirs.items()
