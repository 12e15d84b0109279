"""The evaluation guide's own commands, on the demo model and local tasks. `make test-evaluators` installs the tools."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from support import ROOT
from transformers import AutoModel, AutoTokenizer

from nemotron_h_vl import demo

GUIDE = MarkdownIt().parse((ROOT / "docs" / "guides" / "evaluation.md").read_text(encoding="utf-8"))
TOOLS = Path(os.environ["EVALUATION_ENVIRONMENT"])
CHOICES = ["Red.", "A blue circle."]
QUESTIONS = ["What is it?", "What is in the picture, and what colour is the square?"]
TEXT_TASK = {
    "task": "choices",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": "questions.jsonl"},
    "test_split": "train",
    "output_type": "multiple_choice",
    "doc_to_text": "question",
    "doc_to_choice": CHOICES,
    "doc_to_target": 0,
    "metric_list": [{"metric": "acc"}],
}


def block_with(text):
    (block,) = [token.content for token in GUIDE if token.info == "sh" and text in token.content]
    return block


def run(commands, folder):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hf")}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    done = subprocess.run(["sh", "-ec", commands], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "evaluation").symlink_to(TOOLS)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def test_lmms_eval_prints_what_the_guide_shows(folder):
    done = run(block_with("--tasks shapes"), folder)
    (shown,) = [token.content for token in GUIDE if token.info == "text"]
    assert shown in done.stdout, done.stderr  # lmms-eval exits with 0 after an error


def test_the_benchmarks_exist_and_their_command_is_the_tested_one():
    tested = block_with("--tasks shapes").partition("evaluation/bin")[2]
    for local, published in {
        "=toy": "=nano",
        ",device_map=cpu --device cpu": "",
        "shapes --include_path task": "docvqa_val,ocrbench",
    }.items():
        tested = tested.replace(local, published)
    assert block_with("docvqa_val").endswith(tested)
    for task in ("docvqa_val", "docvqa_test", "ocrbench"):
        assert list(TOOLS.glob(f"lib/*/site-packages/lmms_eval/tasks/*/{task}.yaml"))


@pytest.mark.parametrize("is_chat", [False, True])
def test_lm_eval_scores_each_choice_as_the_model_does_alone(folder, is_chat):
    (folder / "questions.jsonl").write_text("\n".join(json.dumps({"question": text}) for text in QUESTIONS))
    (folder / "task").mkdir()
    (folder / "task" / "choices.yaml").write_text(json.dumps(TEXT_TASK))
    flags = "choices --include_path task --device cpu" + " --apply_chat_template" * is_chat
    run("nemotron-h-vl export demo nano\n" + block_with("hellaswag").replace("hellaswag", flags), folder)

    model = AutoModel.from_pretrained(demo.CHECKPOINT)
    tokenizer = AutoTokenizer.from_pretrained(demo.CHECKPOINT)
    (samples,) = folder.glob("results/*/samples_*.jsonl")
    scored = 0
    for line in samples.read_text().splitlines():
        sample = json.loads(line)
        for request, (logprob, _) in zip(sample["arguments"].values(), sample["filtered_resps"], strict=True):
            context, choice = request.values()
            assert context.endswith("<think></think>") == is_chat
            ids = torch.tensor(tokenizer.encode(context + choice))
            each = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            assert float(logprob) == pytest.approx(each[len(tokenizer.encode(context)) - 1 :].sum().item(), abs=1e-3)
            scored += 1
    assert scored == 4
