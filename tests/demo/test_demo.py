import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from nemotron_h_vl import demo
from nemotron_h_vl.demo import train


@pytest.mark.slow
def test_the_demo_is_small_and_reads_its_answers_from_the_image():
    assert sum(file.stat().st_size for file in demo.CHECKPOINT.iterdir()) <= 5_000_000
    model = AutoModelForImageTextToText.from_pretrained(demo.CHECKPOINT)
    processor = AutoProcessor.from_pretrained(demo.CHECKPOINT)
    assert processor.tokenizer.padding_side == "left"  # or generate would warn
    right, shuffled = train.score(model, processor, count=400)
    chance = (1 / 6 + 1 / 4) / 2  # six colours, four shapes
    assert right >= 0.95
    assert abs(shuffled - chance) < 0.07


@pytest.mark.slow
def test_training_follows_its_seed(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "score", lambda *_: (0, 0))
    weights = []
    for run, seed in enumerate("001"):
        monkeypatch.setattr(sys, "argv", ["train", str(tmp_path / str(run)), "--steps=2", f"--seed={seed}"])
        train.main()
        weights.append(load_file(tmp_path / str(run) / "model.safetensors")["mlp1.1.weight"])
    assert torch.equal(weights[0], weights[1])
    assert not torch.equal(weights[0], weights[2])
    assert {file.name for file in (tmp_path / "0").iterdir()} == {file.name for file in demo.CHECKPOINT.iterdir()}
