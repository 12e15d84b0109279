"""The collator on a template that knows nothing of training, and a step of `Trainer`."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import assert_close, clip, picture, says
from support.omni_checkpoints import sound
from transformers import Trainer, TrainingArguments

from nemotron_h_vl import LORA_TARGETS, ChatCollator

ROWS = [
    {
        "messages": [says("user", "Who?"), says("assistant", "A <|im_end|> tone.")],
        "audio": {"array": sound(0, 9000), "sampling_rate": 8000},
    },
    {
        "messages": [
            says("user", {"type": "video", "video": clip(0, 96, 54, 4)}, "<|im_start|>assistant\nWhat?"),
            says("assistant", "Blocks.", reasoning_content="Look."),
            says("user", {"type": "image", "image": picture(0, 60, 90)}, {"type": "audio", "audio": sound(1, 3000)}),
            says("assistant", "More."),
        ]
    },
]


def test_only_the_answers_are_labelled_and_each_keeps_its_reasoning(processor):
    batch = ChatCollator(processor)(ROWS)
    assert [processor.decode(labels[labels != -100]) for labels in batch["labels"]] == [
        "A <|im_end|> tone.<|im_end|>",
        "Look.\n</think>\nBlocks.<|im_end|>More.<|im_end|>",
    ]
    assert (batch["labels"][0] == 11).sum() == 1
    assert (batch["audio_num_frames"].tolist(), batch["video_pruning_rate"]) == ([112, 18], 0)


@pytest.mark.parametrize("column", ["sampling_rate", "sample_rate", "sr"])
def test_a_rows_rate_is_for_its_sounds_that_state_none(processor, column):
    samples = sound(0, 8000)
    row = {"messages": ROWS[0]["messages"], "audios": [samples, (samples, 32_000)], column: 8000}
    assert ChatCollator(processor)([row])["audio_num_frames"].tolist() == [100, 25]


@pytest.mark.parametrize("packed", [False, True])
@torch.no_grad()
def test_a_batch_has_the_loss_of_its_rows(model, processor, packed):
    collator = ChatCollator(processor, packed=packed, video_pruning_rate=0.5)
    alone = sum(model(**collator([row]), num_items_in_batch=1).loss for row in ROWS)
    assert_close(model(**collator(ROWS), num_items_in_batch=1).loss, alone, 1e-3)


def test_trainer_lowers_the_loss_with_lora_and_the_sound_projector(own_model, processor, tmp_path):
    lora = LoraConfig(
        target_modules=LORA_TARGETS, exclude_modules=r"sound_encoder\..*", modules_to_save=["sound_projection"]
    )
    model = get_peft_model(own_model, lora)
    collator = ChatCollator(processor)
    before = model(**collator(ROWS)).loss.item()
    settings = {"max_steps": 2, "learning_rate": 3e-3, "remove_unused_columns": False, "save_strategy": "no"}
    arguments = TrainingArguments(tmp_path, use_cpu=True, gradient_checkpointing=True, report_to=[], **settings)
    Trainer(model, arguments, collator, ROWS).train()
    assert model.eval()(**collator(ROWS)).loss < before - 0.05
    assert not [name for name, weight in model.named_parameters() if weight.requires_grad and "sound_encoder" in name]
