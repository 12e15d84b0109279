"""Omni's media: images and pairs of frames, which share a placeholder, and clips of sound. Each has its own length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nemotron_h_vl.layers.modalities import Modality, Placeholders
from nemotron_h_vl.multimodal.embedding import Feed, Media
from nemotron_h_vl.omni.configuration_nemotron_omni import NemotronH_Nano_Omni_Reasoning_V3_Config
from nemotron_h_vl.omni.grids import FRAMES_PER_PAIR, MERGE_SIZE, Grid, count_pairs
from nemotron_h_vl.sound.features import FRAMES_PER_TOKEN, MEL_BINS, tokens_of_clip

NO_SOUND_ENCODER = "The model takes no sound: its checkpoint has no sound encoder, as sound_config is null."
AS_RETURNED = "as the processor returns them"


class Encoders(Protocol):
    """What this module uses of the model."""

    config: NemotronH_Nano_Omni_Reasoning_V3_Config
    items_per_call: int

    def see(self, items: Sequence[Tensor]) -> Tensor: ...

    def hear(self, clips: Sequence[Tensor]) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class OmniMedia(Media):
    pixel_values: Tensor | None = None  # (patches, 3 x size x size): of images and frames, in the prompts' order
    image_grid_thw: Tensor | None = None  # (images and videos, 3): frames, rows, columns. Only an image has one frame
    input_features: Tensor | None = None  # (frames of all clips, mel bins)
    audio_num_frames: Tensor | None = None  # (clips,)

    @property
    def is_empty(self) -> bool:
        arguments = (self.pixel_values, self.image_grid_thw, self.input_features, self.audio_num_frames)
        return all(argument is None or not len(argument) for argument in arguments)

    def grids(self) -> list[list[int]]:
        grids = torch.empty(0, 3) if self.image_grid_thw is None else torch.as_tensor(self.image_grid_thw)
        listed: list[list[int]] = grids.tolist()
        if len(grids) and not (grids.shape[1:] == (3,) and all(_is_grid(*grid) for grid in listed)):
            raise ValueError(
                "Each row of image_grid_thw must be 1 frame or an even number, and even numbers of rows and columns, "
                f"{AS_RETURNED}; not {listed!r:.100}."
            )
        return listed

    def visual_items(self, patch_size: int) -> list[Tensor]:
        """Each image and each pair of frames, as (frames, rows, columns, values of a patch)."""
        grids = self.grids()
        counts = [frames * rows * columns for frames, rows, columns in grids]
        pieces = _split("pixel_values", self.pixel_values, "image_grid_thw", counts, 3 * patch_size**2)
        items: list[Tensor] = []
        for piece, grid in zip(pieces, grids, strict=True):
            items += piece.unflatten(0, grid).split(FRAMES_PER_PAIR)
        return items

    def clips(self) -> list[Tensor]:
        counts = [] if self.audio_num_frames is None else torch.as_tensor(self.audio_num_frames).flatten().tolist()
        return _split("input_features", self.input_features, "audio_num_frames", counts, MEL_BINS)


class _Items:
    """The items of one encoder, and their embeddings if they were all encoded at once."""

    def __init__(self, items: list[Tensor], lengths: list[int], encoder: Callable[[Sequence[Tensor]], Tensor]) -> None:
        self.items = items
        self.lengths = lengths
        self.encoder = encoder
        self.features: Sequence[Tensor] | None = None

    def encode(self, indices: Tensor) -> Tensor:
        if self.features is None:
            return self.encoder([self.items[index] for index in indices.tolist()])
        return torch.cat([self.features[index] for index in indices.tolist()])

    def encode_with(self, blanks: list[Tensor]) -> Tensor:
        """Returns a zero that depends on the encoder."""
        features = self.encoder([*self.items, *blanks])
        self.features = features[: sum(self.lengths)].split(self.lengths)
        return features[:0].sum()

    def feed(self, name: str, source: str, token_id: int, items_per_call: int) -> Feed:
        modality = Modality(name, source, token_id, self.lengths, self.encode, items_per_call)
        return Feed(modality, shortest_run=min(self.lengths, default=2))


class OmniEncoding:
    def __init__(self, model: Encoders, media: OmniMedia) -> None:
        self.model = model
        self.grids = media.grids()
        self.item_counts = [count_pairs(frames) for frames, _, _ in self.grids]  # of each image and video
        items = media.visual_items(model.config.patch_size)
        self.seen = _Items(items, [Grid(*item.shape[1:3]).tokens for item in items], model.see)
        clips = media.clips()
        self.heard = _Items(clips, [tokens_of_clip(len(clip)) for clip in clips], model.hear)
        self.has_sound_encoder = model.config.sound_config is not None
        if clips and not self.has_sound_encoder:
            raise ValueError(NO_SOUND_ENCODER)

    def feeds(self) -> list[Feed]:
        config = self.model.config
        per_call = self.model.items_per_call
        seen = self.seen.feed("image", "images and pairs in pixel_values", config.img_context_token_id, per_call)
        if max(self.item_counts, default=1) > 1:
            seen = seen._replace(count_frames=self._count_items)
        if not self.has_sound_encoder:
            return [seen]
        return [seen, self.heard.feed("sound", "clips in input_features", config.sound_context_token_id, per_call)]

    def video_shapes(self) -> list[tuple[int, int]]:
        return [(count_pairs(frames), Grid(*sides).tokens) for frames, *sides in self.grids if frames > 1]

    def encode_all_at_once(self, embeds: Tensor) -> Tensor:
        """There is a blank image and a blank pair, since each has an embedder of its own."""
        shape = (MERGE_SIZE, MERGE_SIZE, 3 * self.model.config.patch_size**2)
        like = self.seen.items[0] if self.seen.items else embeds
        zero = self.seen.encode_with([like.new_zeros(frames, *shape) for frames in (1, FRAMES_PER_PAIR)]).to(embeds)
        if self.has_sound_encoder:
            blanks = [] if self.heard.items else [embeds.new_zeros(FRAMES_PER_TOKEN, MEL_BINS)]
            zero = zero + self.heard.encode_with(blanks).to(embeds)
        return zero

    def _count_items(self, ids: Tensor, placeholders: Placeholders) -> list[int]:
        """An image is as a video of one pair, which pruning keeps whole."""
        return self.item_counts


def _is_grid(frames: object, rows: object, columns: object) -> bool:
    if not (isinstance(frames, int) and isinstance(rows, int) and isinstance(columns, int)):
        return False
    is_paired = frames == 1 or frames % FRAMES_PER_PAIR == 0
    return is_paired and min(frames, rows, columns) > 0 and rows % MERGE_SIZE == 0 and columns % MERGE_SIZE == 0


def _split(name: str, values: Tensor | None, counts_name: str, counts: list[int], width: int) -> list[Tensor]:
    if not counts and (values is None or not len(values)):
        return []
    shape = (sum(counts), width)
    if values is None or values.shape != shape or not values.is_floating_point() or min(counts) < 1:
        found = "None" if values is None else f"{values.dtype} of shape {tuple(values.shape)}"
        raise ValueError(f"By {counts_name}, {name} must be floats of shape {shape}, {AS_RETURNED}; not {found}.")
    return list(values.split(counts))
