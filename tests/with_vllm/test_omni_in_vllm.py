"""An export of Nano Omni against real vLLM, on the prompts and media of the recorded vectors: `make test-vllm`."""

import json

import pytest
import torch
from support import ROOT, clip, omni_checkpoints, picture
from support.omni_checkpoints import sound
from transformers import AutoModel, AutoProcessor

from nemotron_h_vl.cli.main import main

RECORDED = json.loads((ROOT / "tests" / "data" / "omni_vectors.json").read_text())["cases"]
FPS, SAMPLE_RATE, PRUNING_RATE = 2, 16_000, 0.5


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    root = tmp_path_factory.mktemp("omni")
    source = omni_checkpoints.write_published(
        root / "source", omni_checkpoints.nano_omni_config(omni_checkpoints.VLLM_TOWER)
    )
    assert main(["export", str(source), str(root / "exported"), "--for-vllm"]) == 0
    return root / "exported"


def media_of(case):
    return {
        "images": [picture(*image) for image in case.get("images", [])],
        "videos": [clip(*video) for video in case.get("videos", [])],
        "audio": [sound(*audio) for audio in case.get("audio", [])],
    }


def timing_of(frames):
    count = len(frames)
    facts = {"fps": FPS, "frames_indices": list(range(count)), "total_num_frames": count, "duration": count / FPS}
    return facts | {"do_sample_frames": False}


def as_request(case):
    media = media_of(case)
    data = {
        "image": media["images"],
        "video": [(frames, timing_of(frames)) for frames in media["videos"]],
        "audio": [(wave, SAMPLE_RATE) for wave in media["audio"]],
    }
    return {"prompt": case["prompt"], "multi_modal_data": {kind: items for kind, items in data.items() if items}}


@pytest.mark.parametrize("rate", [0.0, PRUNING_RATE])
def test_an_export_gives_our_tokens_and_log_probabilities(vllm, exported, show, rate):
    if vllm.version < "0.36":
        pytest.skip("Omni is checked from vLLM 0.36 on")
    cases = [case for case in RECORDED if case.get("video_pruning_rate", 0) == rate]
    requests = {case["name"]: as_request(case) for case in cases}
    answers = vllm.call("generate", model=str(exported), requests=requests, video_pruning_rate=rate)

    model, processor, gaps = AutoModel.from_pretrained(exported), AutoProcessor.from_pretrained(exported), []
    options = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}
    for case in cases:
        theirs, inputs = (
            answers[case["name"]],
            processor(text=case["prompt"], **media_of(case), fps=FPS, return_tensors="pt"),
        )
        output = model.generate(**inputs, video_pruning_rate=rate, **options)
        assert rate or theirs["prompt"] == inputs.input_ids[0].tolist(), case["name"]
        assert theirs["tokens"] == output.sequences[0, -12:].tolist(), case["name"]
        for ours, top in zip(torch.cat(output.logits).log_softmax(1), theirs["top"], strict=True):
            gaps += [abs(ours[token].item() - logprob) for token, logprob in top.items()]
    gap = torch.tensor(gaps).max().item()
    show(f"Omni, {len(cases)} cases at a pruning rate of {rate}: log-probabilities within {gap:.1e}")
    assert gap < 1e-4
