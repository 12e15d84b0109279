"""Rows of chat messages -> training batches, and the layers that adapters go on."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.media.images import each_image
from nemotron_h_vl.ops.cross_entropy import IGNORED_LABEL
from nemotron_h_vl.prompts.messages import SOURCE_KEYS, copy_message
from nemotron_h_vl.prompts.options import MEDIA_KEYS, MEDIA_OPTIONS, refuse_unknown

# Every projection of the language layers. Nothing in the tower, the projector or the head has one of these names.
LORA_TARGETS = ["in_proj", "out_proj", "up_proj", "down_proj", "q_proj", "k_proj", "v_proj", "o_proj"]


class ChatCollator:
    """Labels each answer, and gives it the opening that `generate` will: `<think></think>`, or its reasoning.

    With `packed`, the rows become one, without padding. `options` are the processor's, for images and videos.
    """

    def __init__(
        self,
        processor: Any,
        *,
        max_length: int | None = None,
        packed: bool = False,
        video_pruning_rate: float = 0.0,
        **options: Any,
    ) -> None:
        refuse_unknown(options, MEDIA_OPTIONS - {"video_metadata"})
        if "for_training" not in str(processor.chat_template):
            raise ValueError("The processor's chat template has no for_training variable. Use this project's template.")
        self.processor, self.max_length, self.packed, self.options = processor, max_length, packed, options
        self.video_pruning_rate = check_pruning_rate(video_pruning_rate)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        encoded = []
        for index, row in enumerate(rows):
            try:
                encoded.append(self._encode(row))
            except Exception as error:  # from the template, a decoder or a file: none of them knows the row
                raise ValueError(f"{_name(row, index)} cannot be used: {error}") from error
        ids, labels = ([each[key] for each in encoded] for key in ("input_ids", "labels"))
        batch: dict[str, Any]
        if self.packed:
            columns = {"input_ids": ids, "labels": labels, "position_ids": [torch.arange(len(each)) for each in ids]}
            batch = {key: torch.cat(parts)[None] for key, parts in columns.items()}
        else:
            batch = {
                "input_ids": pad_sequence(ids, True, self.processor.tokenizer.pad_token_id),
                "attention_mask": pad_sequence([torch.ones_like(each) for each in ids], True, 0),
                "labels": pad_sequence(labels, True, IGNORED_LABEL),
            }
        for key in MEDIA_KEYS:
            if parts := [each[key] for each in encoded if key in each]:
                batch[key] = torch.cat(parts)
        if "pixel_values_videos" in batch:  # or evaluation would prune as generation does, and training not
            batch["video_pruning_rate"] = self.video_pruning_rate
        return batch

    def _encode(self, row: Mapping[str, Any]) -> dict[str, Tensor]:
        if not row.get("messages"):
            raise ValueError("it has no messages. With Trainer, set remove_unused_columns=False.")
        messages, tools = _with_media(row), row.get("tools")
        answers = [message for message in messages if message["role"] == "assistant"]
        if not answers or not all(map(_says_something, answers)):
            raise ValueError("it has no answer, or an empty one. The model learns from the assistant's messages.")
        calls = [call.get("function") or call for answer in answers for call in answer.get("tool_calls") or ()]
        if _holds_null([tools or (), *(call.get("arguments") or () for call in calls)]):
            raise ValueError(
                "its tools or a call's arguments hold a null, as a Dataset adds for the keys of other rows. Give each "
                "as a JSON string."
            )
        encoded = self.processor.apply_chat_template(
            messages,
            tools=json.loads(tools) if isinstance(tools, str) else tools,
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
        return {**encoded, "input_ids": ids, "labels": ids.where(encoded["assistant_masks"][0].bool(), IGNORED_LABEL)}


def _parts(message: Mapping[str, Any]) -> list[Any]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def _texts(message: Mapping[str, Any]) -> Iterator[str]:
    return (part["text"] for part in _parts(message) if isinstance(part, Mapping) and part.get("text"))


def _says_something(answer: Mapping[str, Any]) -> bool:
    return bool(answer.get("tool_calls") or "".join(_texts(answer)).rpartition("</think>")[2].strip())


def _holds_null(value: Any) -> bool:
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list) else ()
    return value is None or any(map(_holds_null, inner))


def _with_media(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """As in TRL, columns of media fill the parts that have no source, or else open the first user message."""
    messages = [copy_message(message) for message in row["messages"]]
    prompts = [message for message in messages if message["role"] in ("system", "user")]
    for message in prompts:
        message["content"] = [dict(part) if isinstance(part, Mapping) else part for part in _parts(message)]
    parts = [part for message in prompts for part in message["content"] if isinstance(part, dict)]
    videos = [] if row.get("video") is None else [row["video"]]
    for kind, given in (
        ("video", [*videos, *(row.get("videos") or ())]),
        ("image", list(each_image([row.get("image"), row.get("images")]))),
    ):
        empty = [
            part for part in parts if part.get("type") == kind and all(part.get(key) is None for key in SOURCE_KEYS)
        ]
        if given and not empty and (first := next((each for each in prompts if each["role"] == "user"), None)):
            first["content"][:0] = empty = [{"type": kind} for _ in given]
        if len(empty) != len(given):
            raise ValueError(f"its messages have {len(empty)} {kind} part(s) to fill, and its columns {len(given)}.")
        for part, source in zip(empty, given, strict=True):
            part[kind] = source
    return messages


def _name(row: Any, index: int) -> str:
    """A collator is not told where in the data set a row is."""
    if isinstance(row, Mapping) and row.get("id") is not None:
        return f"The row {row['id']}"
    return f"Row {index} of the batch, {row!r:.300},"
