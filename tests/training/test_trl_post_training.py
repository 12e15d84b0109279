"""TRL's GRPO, RLOO and DPO, and SFT on its own collator, without patches on the demo model."""

from random import Random

import datasets
import pytest
import torch
import transformers
import trl
from packaging.version import Version
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor, set_seed

from nemotron_h_vl import LORA_TARGETS, demo
from nemotron_h_vl.demo.scenes import Figure, draw_scene

pytestmark = pytest.mark.slow

SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
    "logging_steps": 1,
    "save_strategy": "no",
    "gradient_checkpointing": False,
}
ONLINE = SETTINGS | {"num_generations": 2, "max_completion_length": 6, "max_steps": 2}
QUESTION = [{"role": "user", "content": "What colour is the circle?"}]
ONE_TILE = (48, 48)
THREE_TILES = (96, 48)
FIVE_TILES = (96, 96)


@pytest.fixture
def processor():
    return AutoProcessor.from_pretrained(demo.CHECKPOINT)


@pytest.fixture
def model():
    set_seed(0)
    return AutoModelForImageTextToText.from_pretrained(demo.CHECKPOINT)


def circle(colour, size):
    return draw_scene([Figure(colour, "circle")], Random(0)).resize(size)


@pytest.fixture
def prompts():
    """The rows differ in their numbers of images and of tiles."""
    images = [[circle("red", THREE_TILES)], [circle("blue", ONE_TILE), circle("green", FIVE_TILES)]]
    return datasets.Dataset.from_dict({"prompt": [QUESTION] * 2, "images": images})


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def length_reward(completions, **_):
    return [float(len(str(completion))) for completion in completions]


def online_trainer(kind, model, processor, rows, folder, reward=length_reward, tools=None, **settings):
    config = getattr(trl, f"{kind}Config")(folder, **ONLINE | settings)
    more = {"tools": tools} if tools else {}
    trainer_class = getattr(trl, f"{kind}Trainer")
    return trainer_class(model, reward, config, train_dataset=rows, processing_class=processor, **more)


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
def test_several_tiles_a_reference_model_and_reused_rollouts(model, processor, prompts, tmp_path, kind):
    settings = {"beta": 0.04, "num_iterations": 2, "temperature": 3.0, "learning_rate": 1e-3, "max_steps": 3}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    trainer = online_trainer(kind, model, processor, prompts, tmp_path, **settings, **sizes)
    trainer.train()
    divergence = logged(trainer, "kl")
    assert divergence[0] == pytest.approx(0, abs=1e-5)  # so each model scored each row with its own tiles
    assert abs(divergence[-1]) > 1e-4


@pytest.mark.parametrize("token", ["<image>", "<video>"])
def test_a_rollout_may_sample_a_placeholder(model, processor, prompts, tmp_path, token):
    token_id = processor.tokenizer.convert_tokens_to_ids(token)
    sampled = []

    def reward(completion_ids, **_):
        sampled.extend(completion_ids)
        return [float(index) for index in range(len(completion_ids))]

    forced = {"suppress_tokens": None, "sequence_bias": [[[token_id], 100.0]]}
    trainer = online_trainer(
        "GRPO", model, processor, prompts, tmp_path, reward, generation_kwargs=forced, per_device_train_batch_size=4
    )
    with pytest.warns(UserWarning, match="read as text"):
        trainer.train()
    assert sampled == [[token_id] * 6] * 8


def test_grpo_raises_a_reward(model, processor, tmp_path):
    """The reward is for calling a red circle purple, which the model at first rarely does."""

    def says_purple(completions, **_):
        return [float(completion[0]["content"] == "Purple") for completion in completions]

    rows = datasets.Dataset.from_dict({"prompt": [QUESTION], "image": [circle("red", THREE_TILES)]})
    settings = {"num_generations": 16, "per_device_train_batch_size": 16, "max_completion_length": 1}
    settings |= {"temperature": 3.0, "learning_rate": 2e-3, "max_steps": 14, "lr_scheduler_type": "constant"}
    trainer = online_trainer("GRPO", model, processor, rows, tmp_path, says_purple, **settings, seed=1)
    trainer.train()
    rewards = logged(trainer, "reward")
    assert sum(rewards[:2]) / 2 < 0.15
    assert sum(rewards[-4:]) / 4 > 0.5


def test_grpo_calls_a_tool_and_goes_on_with_the_right_tiles(model, processor, prompts, tmp_path, monkeypatch):
    def add(a: int, b: int) -> int:
        """Adds.

        Args:
            a: A number.
            b: Another.
        """
        return a + b

    # The demo model knows no tools, so the first reply to the prompts with two images is written for it.
    call = processor.tokenizer.encode(
        '<TOOLCALL>[{"name": "add", "arguments": {"a": 2, "b": 3}}]</TOOLCALL>\n<SPECIAL_12>'
    )
    generate = model.generate
    calls = []

    def calling_first(**inputs):
        calls.append(inputs)
        ids = inputs["input_ids"]
        if len(calls) > 1:
            return generate(**inputs)
        replies = torch.full((len(ids), len(call)), processor.tokenizer.eos_token_id)
        replies[inputs["attention_mask"].all(dim=1)] = torch.tensor(call)
        return torch.cat([ids, replies], dim=1)

    monkeypatch.setattr(model, "generate", calling_first)
    settings = {
        "max_steps": 1,
        "per_device_train_batch_size": 4,
        "max_completion_length": 150,
        "max_tool_calling_iterations": 1,
    }
    trainer = online_trainer("GRPO", model, processor, prompts, tmp_path, tools=[add], **settings)
    trainer.train()
    assert logged(trainer, "tools/call_frequency") == [0.5]
    assert logged(trainer, "tools/failure_frequency") == [0]
    second = calls[1]
    assert processor.decode(second["input_ids"][0]).endswith(
        "</TOOLCALL>\n<SPECIAL_12>\n<SPECIAL_11>User\n<TOOL_RESPONSE>[5]</TOOL_RESPONSE>\n<SPECIAL_11>Assistant\n<think></think>"
    )
    assert second["pixel_values"].equal(processor(prompts[1]["images"] * 2).pixel_values)


def reasoned(thought):
    return [{"role": "assistant", "content": f"<think>\n{thought}\n</think>\n\nRed."}]


@pytest.mark.parametrize("has_image", [False, True])
def test_dpo_learns_from_a_pair_that_differs_only_in_its_reasoning(model, processor, tmp_path, has_image):
    row = {"prompt": [{"role": "user", "content": "What colour? /think"}]}
    row |= {"chosen": reasoned("I see a circle."), "rejected": reasoned("I see a square.")}
    if has_image:
        row["images"] = [circle("red", THREE_TILES)]
    config = trl.DPOConfig(tmp_path, **SETTINGS, max_steps=3, learning_rate=1e-2)
    adapters = LoraConfig(target_modules=LORA_TARGETS)
    rows = datasets.Dataset.from_list([row])
    trainer = trl.DPOTrainer(model, args=config, train_dataset=rows, processing_class=processor, peft_config=adapters)
    trainer.train()
    assert logged(trainer, "rewards/margins")[-1] > 0.05


@pytest.mark.parametrize("has_image", [False, True])
@pytest.mark.parametrize("is_split", [False, True], ids=["messages", "prompt and completion"])
def test_sft_on_trls_collator_labels_the_reasoning(model, processor, tmp_path, has_image, is_split):
    if has_image and not is_split and Version(transformers.__version__) < Version("5.18"):
        pytest.skip("TRL masks the prompts of image rows only from transformers 5.18 on")
    prompt = [{"role": "user", "content": "What colour? /think"}]
    answer = reasoned("I see a circle.")
    row = {"prompt": prompt, "completion": answer} if is_split else {"messages": prompt + answer}
    if has_image:
        row["images"] = [circle("red", THREE_TILES)]
    config = trl.SFTConfig(tmp_path, **SETTINGS, assistant_only_loss=not is_split)
    trainer = trl.SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list([row]), processing_class=processor)
    labels = next(iter(trainer.get_train_dataloader()))["labels"]
    assert processor.decode(labels[labels >= 0]).rstrip() == "I see a circle.\n</think>\n\nRed.\n<SPECIAL_12>"
