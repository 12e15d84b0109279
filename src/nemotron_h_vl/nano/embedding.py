"""The processor's output -> the language model's input: text, tiles and frames in one sequence of embeddings."""

import warnings
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemotron_h_vl.hf.distributed import is_distributed
from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.layers.modalities import MASKED_ID, Modality, Placeholders
from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.nano.configuration_nemotron_h_vl import NemotronH_Nano_VL_V2_Config

# Within one video, every frame is followed by the same three tokens: `</img>`, a newline and the start of "Frame".
TOKENS_AFTER_FRAME = 3


class TileEncoder(Protocol):
    """What this module uses of the model."""

    config: NemotronH_Nano_VL_V2_Config
    img_context_token_id: int
    video_context_token_id: int
    num_image_token: int
    tiles_per_call: int

    def get_input_embeddings(self) -> nn.Module: ...

    def vision_modules(self) -> list[nn.Module]: ...

    def extract_feature(self, pixel_values: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Media:
    """The arguments of `forward` and `generate` that concern pixels."""

    pixel_values: Tensor | None = None
    num_patches: Tensor | None = None
    pixel_values_videos: Tensor | None = None
    video_num_frames: Tensor | None = None
    video_pruning_rate: float | None = None
    image_flags: Tensor | None = None
    num_tiles: Tensor | None = None

    def __post_init__(self) -> None:
        _check_counts("num_patches", self.num_patches, "pixel_values", self.pixel_values)
        _check_counts("num_tiles", self.num_tiles, "pixel_values", self.pixel_values)
        _check_counts("video_num_frames", self.video_num_frames, "pixel_values_videos", self.pixel_values_videos)
        if self.video_pruning_rate is not None:
            check_pruning_rate(self.video_pruning_rate)

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> Self:
        return cls(**{field.name: options.pop(field.name, None) for field in fields(cls)})

    @property
    def has_pixels(self) -> bool:
        return _count(self.pixel_values) + _count(self.pixel_values_videos) > 0

    def tiles(self) -> Tensor:
        """Training code for the published model pads a batch with tiles that it flags 0."""
        tiles = torch.empty(0) if self.pixel_values is None else self.pixel_values
        if self.image_flags is None:
            return tiles
        flags = self.image_flags.flatten()
        if len(flags) != len(tiles) or ((flags != 0) & (flags != 1)).any():
            raise ValueError(f"image_flags must be a 0 or 1 for each of the {len(tiles)} tiles, not {flags.tolist()}.")
        return tiles[flags.to(tiles.device) == 1]

    def frames(self) -> Tensor:
        return torch.empty(0) if self.pixel_values_videos is None else self.pixel_values_videos

    def without_default_pruning(self) -> Self:
        return self if self.video_pruning_rate is not None else replace(self, video_pruning_rate=0.0)


class Embedded(NamedTuple):
    embeds: Tensor  # (batch, new positions, hidden size)
    kept: Tensor | None  # (batch, new positions): those that pruning keeps, or None for all


def embed_inputs(
    model: TileEncoder,
    input_ids: Tensor | None,
    inputs_embeds: Tensor | None,
    media: Media,
    layout: BatchLayout,
    cached_ids: Tensor | None = None,
) -> Embedded:
    """For the new positions. With `cached_ids`, in which masked ones are `MASKED_ID`, the pixels may be theirs too."""
    if inputs_embeds is not None and not media.has_pixels:
        return Embedded(inputs_embeds, None)
    if input_ids is None:
        raise ValueError("Pass input_ids. Only a call without pixels can use inputs_embeds alone.")
    embeds = model.get_input_embeddings()(input_ids) if inputs_embeds is None else inputs_embeds
    if layout.length == 1 and not media.has_pixels:  # a decoding step, where the model may have chosen any token
        return Embedded(embeds, None)

    ids = input_ids.where(layout.mask(input_ids.device), MASKED_ID)
    if cached_ids is not None:
        ids = torch.cat([cached_ids, ids], dim=1)
    covered = ids.shape[1] - layout.length
    tiles = _Tiles(model, media)
    images = _find_placeholders(tiles.images(), ids, covered, model.num_image_token)
    videos = _find_placeholders(tiles.videos(), ids, covered, model.num_image_token)
    rate = _pruning_rate(model, media)
    _check_context(model.config, layout, videos, rate)

    if is_distributed(*model.vision_modules()):
        embeds = embeds + tiles.encode_all_at_once(embeds)
    elif media.has_pixels and (inputs_embeds is not None or embeds.requires_grad):
        embeds = embeds.clone()
    images.fill(embeds)
    if not rate or not len(videos):
        videos.fill(embeds)
        return Embedded(embeds, None)
    frame_counts = _listed(media.video_num_frames) or _frames_per_row(ids, videos, model.num_image_token)
    return Embedded(embeds, videos.fill_and_prune(embeds, frame_counts, rate))


class _Tiles:
    """Nano's modalities. An item of either is one tile, and one encoder serves both."""

    def __init__(self, model: TileEncoder, media: Media) -> None:
        self.model = model
        self.pixels = {"image": media.tiles(), "video": media.frames()}
        self.features: dict[str, Tensor] = {}

    def images(self) -> Modality:
        return self._modality("image", "tiles in pixel_values", self.model.img_context_token_id)

    def videos(self) -> Modality:
        return self._modality("video", "frames in pixel_values_videos", self.model.video_context_token_id)

    def _modality(self, name: str, source: str, token_id: int) -> Modality:
        def encode(items: Tensor) -> Tensor:
            if name in self.features:
                return self.features[name][items].flatten(0, 1)
            return self.model.extract_feature(self.pixels[name][items]).flatten(0, 1)

        lengths = [self.model.num_image_token] * len(self.pixels[name])
        return Modality(name, source, token_id, lengths, encode, self.model.tiles_per_call)

    def encode_all_at_once(self, embeds: Tensor) -> Tensor:
        """Every process has to call the encoder exactly once, so one without pixels encodes a blank tile.

        Returns a zero to add to the embeddings, through which the encoder always gets a gradient.
        """
        size = self.model.config.force_image_size
        given = [pixels.to(embeds.device) for pixels in self.pixels.values() if len(pixels)]
        features = self.model.extract_feature(torch.cat(given) if given else embeds.new_zeros(1, 3, size, size))
        counts = [len(pixels) for pixels in self.pixels.values()]
        self.features = dict(zip(self.pixels, features[: sum(counts)].split(counts), strict=True))
        return features[:0].sum().to(embeds)


def _find_placeholders(modality: Modality, ids: Tensor, covered: int, tokens_per_tile: int) -> Placeholders:
    """A model may sample a placeholder, and a trainer then scores that answer. Such a token is read as text.

    The processor writes placeholders in runs of whole tiles, so a shorter run that is left over is none of its.
    """
    try:
        return Placeholders(modality, ids, covered)
    except ValueError:
        is_placeholder = F.pad(ids == modality.token_id, (0, 1))  # so that no run goes on into the next row
        _, runs, lengths = is_placeholder.unique_consecutive(return_inverse=True, return_counts=True)
        is_stray = (is_placeholder & (lengths[runs] < tokens_per_tile))[:, :-1]
        placeholders = Placeholders(modality, ids.masked_fill(is_stray, MASKED_ID), covered)
    warnings.warn(
        f"input_ids has {modality.name} tokens that stand for no {modality.name}. They are read as text, which is "
        f"right if the model wrote them. To show it the {modality.name}, make the inputs with the processor.",
        stacklevel=2,
    )
    return placeholders


def _pruning_rate(model: TileEncoder, media: Media) -> float:
    if media.video_pruning_rate is None:
        return check_pruning_rate(model.config.video_pruning_rate)
    return float(media.video_pruning_rate)


def _check_context(config: NemotronH_Nano_VL_V2_Config, layout: BatchLayout, videos: Placeholders, rate: float) -> None:
    """Before the vision encoder runs."""
    pruned = (videos.new.sum(dim=1).cpu() * rate).ceil()
    lengths = torch.tensor(layout.cached_lengths) + torch.tensor(layout.unmasked_lengths()) - pruned
    longest = int(lengths.max())
    limit = config.llm_config.max_position_embeddings
    if longest > limit:
        raise ValueError(
            f"The input has {longest:,} positions after pruning, and the model's context is {limit:,}. Shorten "
            "it, raise video_pruning_rate, or raise config.llm_config.max_position_embeddings."
        )


def _frames_per_row(ids: Tensor, videos: Placeholders, tokens_per_frame: int) -> list[int]:
    """Scripts for the published model give no frame counts, and have one video in a row."""
    counts = []
    for row, is_filled in enumerate(videos.filled):
        row_ids = ids[row, -len(is_filled) :]
        last_tokens = is_filled.nonzero()[tokens_per_frame - 1 :: tokens_per_frame, 0].tolist()
        followers = {tuple(row_ids[last + 1 :][:TOKENS_AFTER_FRAME].tolist()) for last in last_tokens[:-1]}
        if len(followers) > 1:
            raise ValueError(
                f"Row {row} seems to hold several videos, and each is pruned by itself. Pass video_num_frames, "
                "as the processor returns it."
            )
        counts.append(len(last_tokens))
    return counts


def _check_counts(name: str, counts: Tensor | None, pixels_name: str, pixels: Tensor | None) -> None:
    """`counts` are the tiles of each image or prompt, or the frames of each video."""
    if counts is None:
        return
    total = sum(_listed(counts))
    if total != _count(pixels):
        # transformers' pipeline keeps only the first frame of each video when it makes a batch.
        hint = " In a pipeline, videos need batch_size=1." if name == "video_num_frames" else ""
        raise ValueError(f"{name} adds up to {total} tiles, but {pixels_name} has {_count(pixels)}.{hint}")


def _listed(counts: Tensor | None) -> list[int]:
    return [] if counts is None else torch.as_tensor(counts).flatten().tolist()


def _count(pixels: Tensor | None) -> int:
    return 0 if pixels is None else len(pixels)
