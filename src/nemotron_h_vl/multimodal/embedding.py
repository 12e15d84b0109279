"""The processor's output -> the language model's input: text and media in one sequence of embeddings."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemotron_h_vl.hf.distributed import is_distributed
from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.layers.modalities import MASKED_ID, Modality, Placeholders
from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.multimodal.configuration_multimodal import MultimodalConfig

NEEDS_IDS = "Pass input_ids. Only a call without pixels or sound can use inputs_embeds alone."


@dataclass(frozen=True, kw_only=True)
class Media:
    """The arguments of `forward` and `generate` that concern media. Each model adds its own."""

    video_pruning_rate: float | None = None

    def __post_init__(self) -> None:
        if self.video_pruning_rate is not None:
            check_pruning_rate(self.video_pruning_rate)

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> Self:
        return cls(**{field.name: options.pop(field.name, None) for field in fields(cls)})

    @property
    def is_empty(self) -> bool:
        raise NotImplementedError

    def without_default_pruning(self) -> Self:
        return self if self.video_pruning_rate is not None else replace(self, video_pruning_rate=0.0)


class Feed(NamedTuple):
    """A modality, and what only its model knows about it."""

    modality: Modality
    shortest_run: int  # of the placeholders that the processor writes
    # If it can be pruned: from the ids and its placeholders, the number of items in each video.
    count_frames: Callable[[Tensor, Placeholders], list[int]] | None = None


class Encoding(Protocol):
    """The media of one call, and the encoders for them."""

    def feeds(self) -> list[Feed]: ...

    def video_shapes(self) -> list[tuple[int, int]]:
        """For each video, its items and the tokens of one."""

    def encode_all_at_once(self, embeds: Tensor) -> Tensor:
        """Every process has to call each encoder exactly once, so one without media encodes a blank.

        Returns a zero to add to the embeddings, through which the encoders always get a gradient.
        """


class Embedder(Protocol):
    """What this module uses of the model."""

    @property
    def config(self) -> MultimodalConfig: ...

    def get_input_embeddings(self) -> nn.Module: ...

    def encoder_modules(self) -> list[nn.Module]: ...

    def start_encoding(self, media: Any) -> Encoding: ...


class Embedded(NamedTuple):
    embeds: Tensor  # (batch, new positions, hidden size)
    kept: Tensor | None  # (batch, new positions): those that pruning keeps, or None for all


class _Filling(NamedTuple):
    placeholders: Placeholders
    frame_counts: list[int]  # empty if nothing is pruned


def embed_inputs(
    model: Embedder,
    input_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    media: Media,
    layout: BatchLayout,
    cached_ids: Tensor | None = None,
) -> Embedded:
    """For the new positions. With `cached_ids`, in which masked ones are `MASKED_ID`, the media may be theirs too."""
    if inputs_embeds is not None and media.is_empty:
        return Embedded(inputs_embeds, None)
    if input_ids is None:
        raise ValueError(NEEDS_IDS)
    embeds = model.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
    if layout.length == 1 and media.is_empty:  # a decoding step, where the model may have chosen any token
        return Embedded(embeds, None)

    ids = input_ids.where(layout.mask(input_ids.device), MASKED_ID)
    if cached_ids is not None:
        ids = torch.cat([cached_ids, ids], dim=1)
    rate = _pruning_rate(model.config, media)
    encoding = model.start_encoding(media)
    fillings = [_plan(feed, ids, ids.shape[1] - layout.length, rate) for feed in encoding.feeds()]
    _check_context(model.config, layout, fillings, rate)

    if is_distributed(*model.encoder_modules()):
        embeds = embeds + encoding.encode_all_at_once(embeds)
    elif not media.is_empty and (inputs_embeds is not None or embeds.requires_grad):
        embeds = embeds.clone()
    kept = None
    for placeholders, frame_counts in fillings:
        if frame_counts:  # only one modality holds the videos
            kept = placeholders.fill_and_prune(embeds, frame_counts, rate)
        else:
            placeholders.fill(embeds)
    return Embedded(embeds, kept)


def _plan(feed: Feed, ids: Tensor, covered: int, rate: float) -> _Filling:
    placeholders = _find_placeholders(feed, ids, covered)
    if feed.count_frames is None or not rate or not len(placeholders):
        return _Filling(placeholders, [])
    return _Filling(placeholders, feed.count_frames(ids, placeholders))


def _find_placeholders(feed: Feed, ids: Tensor, covered: int) -> Placeholders:
    """A model may sample a placeholder, and a trainer then scores that answer. Such a token is read as text.

    The processor writes placeholders in runs, so a shorter run that is left over is none of its.
    """
    modality = feed.modality
    try:
        return Placeholders(modality, ids, covered)
    except ValueError:
        is_placeholder = F.pad(ids == modality.token_id, (0, 1))  # so that no run goes on into the next row
        _, runs, lengths = is_placeholder.unique_consecutive(return_inverse=True, return_counts=True)
        is_stray = (is_placeholder & (lengths[runs] < feed.shortest_run))[:, :-1]
        placeholders = Placeholders(modality, ids.masked_fill(is_stray, MASKED_ID), covered)
    warnings.warn(
        f"input_ids has {modality.name} tokens that stand for no {modality.name}. They are read as text, which is "
        f"right if the model wrote them. To show it the {modality.name}, make the inputs with the processor.",
        stacklevel=2,
    )
    return placeholders


def _pruning_rate(config: MultimodalConfig, media: Media) -> float:
    if media.video_pruning_rate is None:
        return check_pruning_rate(config.video_pruning_rate)
    return float(media.video_pruning_rate)


def _check_context(config: MultimodalConfig, layout: BatchLayout, fillings: Sequence[_Filling], rate: float) -> None:
    """Before any encoder runs."""
    lengths = torch.tensor(layout.cached_lengths) + torch.tensor(layout.unmasked_lengths())
    for placeholders, frame_counts in fillings:
        if frame_counts:
            lengths -= (_count_prunable(placeholders, frame_counts, layout.batch) * rate).ceil().long()
    longest = int(lengths.max())
    limit = config.llm_config.max_position_embeddings
    if longest > limit:
        raise ValueError(
            f"The input has {longest:,} positions after pruning, and the model's context is {limit:,}. Shorten "
            "it, raise video_pruning_rate, or raise config.llm_config.max_position_embeddings."
        )


def _count_prunable(placeholders: Placeholders, frame_counts: Sequence[int], batch: int) -> Tensor:
    """In each row. An item that stands alone is kept whole."""
    counts = torch.tensor(frame_counts)
    has_company = (counts > 1).repeat_interleave(counts)
    rows = placeholders.places[has_company[placeholders.items], 0]
    return rows.bincount(minlength=batch)
