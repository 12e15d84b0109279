"""Pipelines, TRL, PEFT and speculative decoding, with Omni's own inputs."""

import copy

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from support import assert_close, chat_inputs, clip, picture, says
from support.omni_checkpoints import sound
from transformers import AutoModel, pipeline
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from nemotron_h_vl import LORA_TARGETS, ChatCollator
from nemotron_h_vl.cli.main import main

IMAGE = {"type": "image", "image": picture(0, 90, 50)}
CHAT = [
    says(
        "user",
        IMAGE,
        {"type": "video", "video": clip(0, 96, 54, 6)},
        {"type": "audio", "audio": sound(0, 5000)},
        "a b a b",
    )
]
ONE_STEP = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "logging_steps": 1}
IMAGES = [[picture(0, 90, 50)], [picture(1, 40, 150), picture(2, 64, 64)]]
PROMPTS = [[{"role": "user", "content": "What?"}], [{"role": "user", "content": "And these?"}]]


def test_a_pipeline_answers_as_generate_does(published, model, processor):
    inputs = chat_inputs(processor, CHAT)
    want = processor.decode(model.generate(**inputs, max_new_tokens=4)[0, -4:])
    answer = pipeline("image-text-to-text", str(published), device="cpu")
    (result,) = answer(text=CHAT, max_new_tokens=4, return_full_text=False)
    assert result["generated_text"].strip() == want.strip()


def test_speculative_decoding_gives_the_greedy_tokens(model, own_model, processor):
    inputs = chat_inputs(processor, CHAT)
    want = model.generate(**inputs, max_new_tokens=5).tolist()
    assert model.generate(**inputs, max_new_tokens=5, prompt_lookup_num_tokens=2).tolist() == want
    assert model.generate(**inputs, max_new_tokens=5, assistant_model=own_model).tolist() == want


def test_an_adapter_is_merged_by_export(published, own_model, processor, tmp_path):
    torch.manual_seed(0)
    lora = LoraConfig(target_modules=LORA_TARGETS, init_lora_weights=False, r=2, lora_alpha=1)
    adapted = get_peft_model(own_model, lora)
    adapted.save_pretrained(tmp_path / "adapter")
    assert main(["export", str(published), str(tmp_path / "out"), f"--adapter={tmp_path / 'adapter'}"]) == 0
    inputs = chat_inputs(processor, CHAT)
    assert_close(AutoModel.from_pretrained(tmp_path / "out")(**inputs).logits, adapted.eval()(**inputs).logits, 1e-3)


def test_sft_trainer_starts_at_the_models_own_loss(model, own_model, processor, tmp_path):
    rows = [{"messages": [*CHAT, says("assistant", "Yes.")]}]
    collator = ChatCollator(processor)
    skip = {"dataset_kwargs": {"skip_prepare_dataset": True}, "remove_unused_columns": False, "max_length": None}
    settings = SFTConfig(tmp_path, **ONE_STEP, **skip)
    numbers = Dataset.from_dict({"number": [0]})
    trainer = SFTTrainer(
        own_model, settings, lambda _: collator(rows), numbers, processing_class=copy.deepcopy(processor)
    )
    assert trainer.train().training_loss == pytest.approx(model(**collator(rows)).loss.item(), abs=1e-4)


def test_dpo_starts_with_no_margin(model, own_model, processor, tmp_path):
    answers = {
        key: [[{"role": "assistant", "content": text}]] * 2 for key, text in (("chosen", "A."), ("rejected", "Bb."))
    }
    rows = Dataset.from_dict({"prompt": PROMPTS, "images": IMAGES, **answers})
    settings = DPOConfig(tmp_path, **ONE_STEP, max_length=None)
    trainer = DPOTrainer(
        own_model, copy.deepcopy(model), settings, train_dataset=rows, processing_class=copy.deepcopy(processor)
    )
    assert trainer.train().training_loss == pytest.approx(0.693147, abs=1e-4)


def test_grpo_scores_each_answer_with_its_own_images(published, processor, tmp_path):
    def length(completions, **_):
        return [float(len(str(completion))) for completion in completions]

    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings = GRPOConfig(tmp_path, **ONE_STEP, **sizes, max_completion_length=3, beta=0.1)
    rows = Dataset.from_dict({"prompt": PROMPTS, "images": IMAGES})
    trainer = GRPOTrainer(str(published), length, settings, rows, processing_class=copy.deepcopy(processor))
    trainer.train()
    assert trainer.state.log_history[0]["kl"] < 1e-6
    assert trainer.state.log_history[0]["grad_norm"] > 0
