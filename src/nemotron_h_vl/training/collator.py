"""Rows of chat messages -> training batches, and the layers that adapters go on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.ops.cross_entropy import IGNORED_LABEL
from nemotron_h_vl.prompts.chat_templates import Tool
from nemotron_h_vl.prompts.messages import Message, read_chat
from nemotron_h_vl.prompts.options import media_options, refuse_unknown
from nemotron_h_vl.training.rows import Row, name_row, read_row

# Every projection of the language layers. Nothing in the vision encoder, projector or head has one of these names.
# Omni's sound encoder and Super VL's draft head do, and PEFT needs `exclude_modules` to leave them out.
LORA_TARGETS = ["in_proj", "out_proj", "up_proj", "down_proj", "q_proj", "k_proj", "v_proj", "o_proj"]
TEXT_KEYS = ("input_ids", "attention_mask", "token_type_ids", "assistant_masks", "labels")


class ChatCollator:
    """Labels each answer, and gives it the opening that `generate` will: `<think></think>`, or its reasoning.

    With `packed`, the rows become one, without padding. `options` are the processor's, for the media.
    """

    def __init__(
        self,
        processor: MultimodalProcessor,
        *,
        max_length: int | None = None,
        packed: bool = False,
        video_pruning_rate: float = 0.0,
        **options: Any,
    ) -> None:
        refuse_unknown(options, set(media_options(processor)) - {"video_metadata"})
        if not getattr(processor, "finds_answers", False) and "for_training" not in str(processor.chat_template):
            raise ValueError("The processor's chat template has no for_training variable. Use this project's template.")
        self.processor = processor
        self.max_length = max_length
        self.packed = packed
        self.video_pruning_rate = check_pruning_rate(video_pruning_rate)
        self.options = options

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        samples = []
        has_video = False
        for index, row in enumerate(rows):
            try:
                messages, tools = read_row(row)
                samples.append(self._encode(messages, tools))
                has_video |= "video" in read_chat(messages, ()).kinds()
            except Exception as error:  # from the template, a decoder or a file: none of them knows the row
                raise ValueError(f"{name_row(row, index)} cannot be used: {error}") from error

        ids = [sample["input_ids"] for sample in samples]
        labels = [sample["labels"] for sample in samples]
        batch: dict[str, Any] = {}
        if self.packed:
            batch.update(_pack(ids, labels))
        else:
            batch.update(_pad(ids, labels, self.processor.tokenizer.pad_token_id))
        # The other outputs list the media in order, so a further row only appends to them.
        for key in dict.fromkeys(key for sample in samples for key in sample if key not in TEXT_KEYS):
            batch[key] = torch.cat([sample[key] for sample in samples if key in sample])
        if has_video:  # or evaluation would prune as generation does, and training not
            batch["video_pruning_rate"] = self.video_pruning_rate
        return batch

    def _encode(self, messages: list[Message], tools: Sequence[Tool] | None) -> dict[str, Tensor]:
        encoded = self.processor.apply_chat_template(
            messages,
            tools=tools,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            return_assistant_tokens_mask=True,
            for_training=True,
            **self.options,
        )
        ids = encoded["input_ids"][0]
        if self.max_length is not None and len(ids) > self.max_length:
            raise ValueError(
                f"it has {len(ids):,} tokens, and max_length is {self.max_length:,}. Raise that, or lower "
                "max_num_tiles or max_frames; rows are never cut."
            )
        is_answer = encoded["assistant_masks"][0].bool()
        labels = ids.where(is_answer, IGNORED_LABEL)
        return {**encoded, "input_ids": ids, "labels": labels}


def _pack(ids: list[Tensor], labels: list[Tensor]) -> dict[str, Tensor]:
    """One row. Positions start again at each sample, which is how the model tells the samples apart."""
    positions = [torch.arange(len(sample)) for sample in ids]
    return {
        "input_ids": torch.cat(ids)[None],
        "labels": torch.cat(labels)[None],
        "position_ids": torch.cat(positions)[None],
    }


def _pad(ids: list[Tensor], labels: list[Tensor], pad_token_id: int) -> dict[str, Tensor]:
    masks = [torch.ones_like(sample) for sample in ids]
    return {
        "input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_token_id),
        "attention_mask": pad_sequence(masks, batch_first=True, padding_value=0),
        "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL),
    }
