"""transformers' `Trainer` and TRL's `SFTTrainer`, without patches, and several processes."""

import json

import datasets
import pytest
import torch
import trl
from peft import LoraConfig
from support import assert_close, chat_rows, checkpoints, picture, run_python, says
from transformers import Trainer, TrainingArguments

from nemotron_h_vl import LORA_TARGETS, ChatCollator

SETTINGS = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
SETTINGS |= {"learning_rate": 3e-3, "max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 2}


@pytest.fixture
def rows(tmp_path):
    return datasets.Dataset.from_list(chat_rows(tmp_path))


def make_trainer(kind, processor, rows, folder, packed=False, **settings):
    settings = SETTINGS | {"remove_unused_columns": False} | settings
    shared = {"train_dataset": rows, "eval_dataset": rows, "processing_class": processor}
    shared |= {"model": checkpoints.make_model(), "data_collator": ChatCollator(processor, packed=packed)}
    if kind == "Trainer":
        return Trainer(args=TrainingArguments(folder, **settings), **shared)
    adapters = LoraConfig(target_modules=LORA_TARGETS) if kind == "SFTTrainer with LoRA" else None
    config = trl.SFTConfig(folder, **settings, dataset_kwargs={"skip_prepare_dataset": True})
    return trl.SFTTrainer(args=config, peft_config=adapters, **shared)


def weights_of(trainer):
    return torch.cat([each.flatten() for each in trainer.model.parameters()])


@pytest.mark.parametrize(
    ("kind", "packed"), [("Trainer", False), ("SFTTrainer", True), ("SFTTrainer with LoRA", False)]
)
@pytest.mark.slow
def test_the_loss_falls_and_a_resumed_run_equals_an_unbroken_one(processor, rows, tmp_path, kind, packed):
    unbroken, resumed = (make_trainer(kind, processor, rows, tmp_path / name, packed) for name in ("a", "b"))
    before = unbroken.evaluate()["eval_loss"]
    unbroken.train()
    assert unbroken.evaluate()["eval_loss"] < 0.9 * before
    resumed.train(resume_from_checkpoint=str(tmp_path / "a" / "checkpoint-3"))
    assert torch.equal(weights_of(resumed), weights_of(unbroken))


@pytest.mark.slow
def test_accumulation_packing_and_the_trainer_change_neither_loss_nor_step(processor, rows, tmp_path):
    one_step = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "save_strategy": "no"}
    results = []
    for kind, size, packed in (
        ("Trainer", 4, False),
        ("Trainer", 1, False),
        ("Trainer", 2, True),
        ("SFTTrainer", 2, True),
    ):
        sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size}
        trainer = make_trainer(kind, processor, rows, tmp_path, packed, **one_step, **sizes)
        results.append((torch.tensor(trainer.train().training_loss), weights_of(trainer)))
    assert_close(results[0][0], checkpoints.make_model().train()(**ChatCollator(processor)(list(rows))).loss)
    for value, weights in results[1:]:
        assert_close(value, results[0][0])
        assert_close(weights, results[0][1], 1e-5)


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer with LoRA"])
def test_smoothed_labels_are_shifted_too(processor, rows, tmp_path, kind):
    plain, smoothed = (
        make_trainer(kind, processor, rows, tmp_path, max_steps=1, label_smoothing_factor=share) for share in (0, 1e-6)
    )
    assert smoothed.train().training_loss == pytest.approx(plain.train().training_loss, abs=1e-4)
    assert "NemotronH_Nano_VL_V2(" in repr(smoothed.model)


@pytest.mark.parametrize("kind", ["images", "text", "packed text"])
def test_trls_own_collators_work(processor, tmp_path, kind):
    talks = [[says("user", f"Which is {number}?"), says("assistant", "This." * number)] for number in range(1, 5)]
    columns = {"messages": talks}
    if kind == "images":
        talks[0][0]["content"].insert(0, {"type": "image"})
        talks[1][0]["content"].insert(0, {"type": "image"})
        columns["images"] = [[picture(0, 90, 40)], [picture(1, 64, 64)], [], []]
    rows, model = datasets.Dataset.from_dict(columns), checkpoints.make_model()
    options = {"packing": True, "max_length": 200} if kind == "packed text" else {}
    config = trl.SFTConfig(tmp_path, **SETTINGS | {"save_strategy": "no"}, **options)
    trainer = trl.SFTTrainer(model, config, train_dataset=rows, eval_dataset=rows, processing_class=processor)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.8 * before


@pytest.mark.slow
def test_ddp_and_fsdp2_on_two_processes_equal_one_process(published, tmp_path):
    done = run_python("-m", "support.two_processes", published, cwd=tmp_path, OMP_NUM_THREADS="1")
    differences = json.loads(done.stdout.splitlines()[-1])
    assert len(differences) == 4
    assert all(difference < 1e-4 for each in differences.values() for difference in each), differences
