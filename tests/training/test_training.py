"""The loss, checkpointing, freezing and adapters."""

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file
from support import (
    DEVICES,
    PeakMemory,
    assert_close,
    assert_relatively_close,
    checkpoints,
    clip,
    count_calls,
    picture,
    text_ids,
)
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from nemotron_h_vl import LORA_TARGETS
from nemotron_h_vl.ops import cross_entropy


@pytest.fixture
def batch(processor):
    inputs = processor(
        [[picture(1, 130, 60)], []],
        ["<image> is this.", "<video> is that, too."],
        [[], [clip(0, 64, 64, 4)]],
        return_tensors="pt",
    )
    return {**inputs, "labels": inputs.input_ids.where(inputs.input_ids >= 10, -100)}


def gradients_of(model, value):
    named = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return {"value": value} | dict(zip(named, torch.autograd.grad(value, list(named.values())), strict=True))


def assert_all_close(got, want, tolerance=1e-4):
    assert got.keys() == want.keys()
    for name in want:
        assert_relatively_close(got[name], want[name], tolerance)


def plain_loss(model, batch):
    """For left-padded rows, whose first label has nothing before it."""
    logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
    labels = batch["labels"].where(batch["attention_mask"].cumsum(1) > 1, -100)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("head", ["plain", "adapted", "autocast"])
def test_the_training_loss_and_its_gradients_equal_cross_entropy_on_the_logits(model, batch, monkeypatch, head, device):
    monkeypatch.setattr(cross_entropy, "LOGITS_AT_A_TIME", 1)  # five blocks, the last one short
    if head == "adapted":
        model = get_peft_model(model, LoraConfig(target_modules=["lm_head", "in_proj"], init_lora_weights=False))
    model, batch = model.to(device).train(), {name: value.to(device) for name, value in batch.items()}
    with torch.autocast(device, torch.bfloat16, enabled=head == "autocast"):
        output, want = model(**batch), plain_loss(model, batch)
    assert output.logits is None
    assert_all_close(gradients_of(model, output.loss), gradients_of(model, want), 0.1 if head == "autocast" else 1e-4)


def test_callers_who_want_logits_get_them(model, batch):
    want = model(**batch, video_pruning_rate=0)
    for options, kept in (({"skip_logits": False}, want.logits), ({"logits_to_keep": 2}, want.logits[:, -2:])):
        got = model.train()(**batch, **options)
        assert_close(got.logits, kept)
        assert_close(got.loss, want.loss)
    assert model.eval()(**batch, skip_logits=True).logits is None
    with pytest.raises(ValueError, match="skip_logits=True needs labels"):
        model(text_ids(1, 3), skip_logits=True)


def test_the_loss_takes_a_small_part_of_the_memory_of_logits(monkeypatch):
    monkeypatch.setattr(cross_entropy, "LOGITS_AT_A_TIME", 2**18)
    model, ids = checkpoints.make_model(vocab_size=20_000, hybrid_override_pattern="-").train(), text_ids(1, 512)
    with PeakMemory() as memory:
        model(ids, labels=ids).loss.backward()
    assert memory.peak < 512 * 20_000 * 4 / 2  # which includes the gradients of the head and the embeddings


def test_accumulated_parts_equal_one_batch_even_if_one_has_no_labels(model):
    ids = text_ids(3, 20)
    labels = ids.where(torch.arange(20) >= torch.tensor([[3], [15], [20]]), -100)
    want = model.train()(ids, labels=labels).loss
    parts = [
        model(row[None], labels=own[None], num_items_in_batch=22).loss for row, own in zip(ids, labels, strict=True)
    ]
    assert_all_close(gradients_of(model.language_model, sum(parts)), gradients_of(model.language_model, want))
    assert model(ids[2:], labels=labels[2:]).loss == 0


def test_a_label_outside_the_vocabulary_is_refused(model):
    with pytest.raises(ValueError, match="A label is 266"):
        model.train()(text_ids(1, 2), labels=torch.tensor([[0, 266]]))


@torch.no_grad()
def test_tiles_flagged_zero_are_left_out(model, processor):
    inputs = processor([picture(1, 130, 60)], "<image>?", return_tensors="pt")
    tiles = inputs.pixel_values
    padded, flags = torch.cat([tiles[:1], -tiles[:1], tiles[1:]]), torch.ones(len(tiles) + 1, 1, dtype=torch.long)
    flags[1] = 0
    assert_close(model(inputs.input_ids, pixel_values=padded, image_flags=flags).logits, model(**inputs).logits)
    ids = text_ids(1, 5)
    assert_close(model(ids, pixel_values=tiles[:1], image_flags=flags[1:2]).logits, model(ids).logits)
    with pytest.raises(ValueError, match="a 0 or 1 for each of the 3 tiles"):
        model(**inputs, image_flags=flags)


def run_and_measure(model, batch):
    """The gradients, and the bytes that waited for the backward pass."""
    with PeakMemory() as memory:
        value = model(**batch).loss
    held = memory.now
    return gradients_of(model, value), held


@pytest.mark.parametrize("device", DEVICES)
def test_checkpointing_repeats_both_towers_and_changes_no_gradient(model, batch, device):
    batch = {name: value.to(device) for name, value in batch.items()} | {"video_pruning_rate": 0.5}
    want, plain = run_and_measure(model.to(device).train(), batch)
    model.gradient_checkpointing_enable()
    parts = (model.vision_model.radio_model.model.blocks[0].norm1, model.language_model.backbone.layers[0].norm)
    calls = [count_calls(part) for part in parts]
    got, checkpointed = run_and_measure(model, batch)
    assert_all_close(got, want)
    assert list(map(len, calls)) == [4, 2]  # the tiles and the frames, twice
    assert checkpointed < plain / 4
    with pytest.raises(ValueError, match="cannot use a cache"):
        model(**batch, use_cache=True)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("part", ["vision_model", "language_model"])
def test_a_frozen_part_leaves_the_other_gradients_as_they_were(model, batch, part, checkpointing):
    want = gradients_of(model, model.train()(**batch).loss)
    getattr(model, part).requires_grad_(False)
    if checkpointing:
        model.gradient_checkpointing_enable()
    tracked = count_calls(model.vision_model.radio_model.model.blocks[1], lambda x: x.requires_grad)
    got = gradients_of(model, model(**batch).loss)
    assert_all_close(got, {name: each for name, each in want.items() if not name.startswith(part)})
    assert any(tracked) == (part != "vision_model")  # autograd keeps nothing of a frozen tower


def take_steps(model, batch):
    """Returns the losses, and the adapters' tensors that never had a gradient."""
    idle = {name for name, each in model.named_parameters() if each.requires_grad}
    optimizer, losses = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 3e-3), []
    for _ in range(4):
        optimizer.zero_grad()
        (value := model.train()(**batch).loss).backward()
        idle -= {name for name, each in model.named_parameters() if each.grad is not None and each.grad.any()}
        optimizer.step()
        losses.append(value.item())
    model.eval()
    return losses, idle


def test_adapters_reach_every_projection_and_save_reload_and_merge(published, batch, tmp_path):
    torch.manual_seed(0)
    model = get_peft_model(
        AutoModelForCausalLM.from_pretrained(published), LoraConfig(task_type="CAUSAL_LM", target_modules=LORA_TARGETS)
    )
    weights = load_file(published / "model.safetensors")
    assert {f"{name}.weight" for name in model.targeted_module_names} == {name for name in weights if "_proj." in name}
    losses, idle = take_steps(model, batch)
    assert (losses[-1] < 0.8 * losses[0], idle) == (True, set())

    want = model(**batch).logits
    model.save_pretrained(tmp_path / "adapter")
    again = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(published), tmp_path / "adapter")
    assert_close(again(**batch).logits, want)
    options = {name: value for name, value in batch.items() if name != "labels"} | {"max_new_tokens": 5}
    tokens = again.generate(**options, cache_implementation="static")
    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    saved = load_file(tmp_path / "merged" / "model.safetensors")
    assert {name: each.shape for name, each in saved.items()} == {name: each.shape for name, each in weights.items()}
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert_close(merged(**batch).logits, want)
    assert torch.equal(merged.generate(**options), tokens)


@pytest.mark.parametrize("device", DEVICES)
def test_qlora_trains_every_adapter(published, batch, device):
    pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(published, quantization_config=four_bits, device_map=device)
    model = prepare_model_for_kbit_training(model, gradient_checkpointing_kwargs={"use_reentrant": False})
    model = get_peft_model(model, LoraConfig(target_modules=LORA_TARGETS))
    assert sum(type(module).__name__ == "Linear4bit" and hasattr(module, "lora_A") for module in model.modules()) == 20
    losses, idle = take_steps(model, {name: value.to(device) for name, value in batch.items()})
    assert (losses[-1] < 0.8 * losses[0], idle) == (True, set())


def test_a_mamba_layer_keeps_only_the_inputs_of_its_operations():
    model, ids = checkpoints.make_model(hybrid_override_pattern="M").train(), text_ids(1, 1024)
    with PeakMemory() as memory:
        output = model(ids, labels=ids)
    projected = ids.numel() * model.language_model.backbone.layers[0].mixer.in_proj.out_features * 4
    assert output.loss.requires_grad
    assert memory.now < 6 * projected
