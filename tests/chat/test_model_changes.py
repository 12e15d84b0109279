"""One model computes the history and the reply, however it has changed since the last turn."""

from contextlib import nullcontext

import pytest
import torch
from support import checkpoints, picture, text_ids
from support.conversations import checked

from nemotron_h_vl import LORA_TARGETS, Conversation

peft = pytest.importorskip("peft")


@pytest.fixture
def tuned(model):
    """With two adapters, of which "default" is active."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=LORA_TARGETS, init_lora_weights=False)
    tuned = peft.get_peft_model(model, config)
    tuned.add_adapter("other", config)
    return tuned.eval()


def train_a_step(chat):
    ids = text_ids(1, 9)
    trained = [parameter for parameter in chat.model.parameters() if parameter.requires_grad]
    chat.model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.AdamW(trained, lr=0.01, fused=True).step()


def write_uncounted(chat):
    chat.model.language_model.backbone.layers[0].norm.weight.data.mul_(2)


def write_one_row(chat):
    with torch.no_grad():
        chat.model.get_input_embeddings().weight[chat.processor.tokenizer.encode("F")[-1]].neg_()


def scale_adapter(chat):
    for module in chat.model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.set_scale("default", 3)


def steer(chat):
    chat.model.language_model.backbone.layers[0].norm.register_forward_hook(lambda _, args, output: -output)


CHANGES = {
    "set_adapter": lambda chat: chat.model.set_adapter("other"),
    "disable": lambda chat: chat.model.disable_adapter_layers(),
    "merge": lambda chat: chat.model.merge_adapter(["other"]),
    "unload": lambda chat: setattr(chat, "model", chat.model.unload()),
    "scale": scale_adapter,
    "training step": train_a_step,
    "write through data": write_uncounted,
    "one row": write_one_row,
    "dtype": lambda chat: chat.model.double(),
    "hook": steer,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_computes_the_history_again_and_then_keeps_it(tuned, processor, change):
    chat = Conversation(tuned, processor)
    chat.ask("First", images=picture(0, 9, 9), max_new_tokens=2)
    change(chat)
    assert checked(chat, "Second").reused_tokens == 0
    assert chat.ask("Third", max_new_tokens=1).reused_tokens > 0


def test_another_model_of_the_same_shape(model, processor):
    chat = Conversation(model, processor)
    checked(chat, "First")
    chat.model = checkpoints.make_model()
    assert checked(chat, "Second").reused_tokens == 0


def test_adapter_names_hold_for_the_history_too(tuned, processor):
    chat = Conversation(tuned, processor)
    chat.ask("First", images=picture(0, 9, 9), max_new_tokens=2)
    names = (["__base__"], ["__base__"], ["other"])
    replies = [checked(chat, "More", adapter_names=each) for each in names]
    assert [reply.reused_tokens > 0 for reply in replies] == [False, True, False]
    assert checked(chat, "Last").reused_tokens == 0


@pytest.mark.parametrize("context", [lambda tuned: tuned.disable_adapter(), lambda _: torch.inference_mode()])
def test_a_turn_inside_a_context(tuned, processor, context):
    chat = Conversation(tuned, processor)
    for around in (nullcontext(), context(tuned), nullcontext()):
        with around:
            assert checked(chat, "Hi").reused_tokens == 0
