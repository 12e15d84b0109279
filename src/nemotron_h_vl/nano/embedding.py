"""Nano's media: tiles and frames, each of which fills the same number of placeholders."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from nemotron_h_vl.layers.modalities import Modality, Placeholders
from nemotron_h_vl.multimodal.embedding import Feed, Media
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

    def extract_feature(self, pixel_values: Tensor) -> Tensor: ...


@dataclass(frozen=True, kw_only=True)
class TileMedia(Media):
    pixel_values: Tensor | None = None
    num_patches: Tensor | None = None
    pixel_values_videos: Tensor | None = None
    video_num_frames: Tensor | None = None
    image_flags: Tensor | None = None
    num_tiles: Tensor | None = None

    def __post_init__(self) -> None:
        _check_counts("num_patches", self.num_patches, "pixel_values", self.pixel_values)
        _check_counts("num_tiles", self.num_tiles, "pixel_values", self.pixel_values)
        _check_counts("video_num_frames", self.video_num_frames, "pixel_values_videos", self.pixel_values_videos)
        super().__post_init__()

    @property
    def is_empty(self) -> bool:
        return _count(self.pixel_values) + _count(self.pixel_values_videos) == 0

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


class TileEncoding:
    """An item of either modality is one tile, and one encoder serves both."""

    def __init__(self, model: TileEncoder, media: TileMedia) -> None:
        self.model = model
        self.media = media
        self.pixels = {"image": media.tiles(), "video": media.frames()}
        self.features: dict[str, Tensor] = {}

    def feeds(self) -> list[Feed]:
        model = self.model
        images = self._modality("image", "tiles in pixel_values", model.img_context_token_id)
        videos = self._modality("video", "frames in pixel_values_videos", model.video_context_token_id)
        return [Feed(images, model.num_image_token), Feed(videos, model.num_image_token, self._count_frames)]

    def video_shapes(self) -> list[tuple[int, int]]:
        return [(frames, self.model.num_image_token) for frames in _listed(self.media.video_num_frames)]

    def encode_all_at_once(self, embeds: Tensor) -> Tensor:
        size = self.model.config.force_image_size
        given = [pixels.to(embeds.device) for pixels in self.pixels.values() if len(pixels)]
        features = self.model.extract_feature(torch.cat(given) if given else embeds.new_zeros(1, 3, size, size))
        counts = [len(pixels) for pixels in self.pixels.values()]
        self.features = dict(zip(self.pixels, features[: sum(counts)].split(counts), strict=True))
        return features[:0].sum().to(embeds)

    def _modality(self, name: str, source: str, token_id: int) -> Modality:
        def encode(items: Tensor) -> Tensor:
            if name in self.features:
                return self.features[name][items].flatten(0, 1)
            return self.model.extract_feature(self.pixels[name][items]).flatten(0, 1)

        lengths = [self.model.num_image_token] * len(self.pixels[name])
        return Modality(name, source, token_id, lengths, encode, self.model.tiles_per_call)

    def _count_frames(self, ids: Tensor, videos: Placeholders) -> list[int]:
        return _listed(self.media.video_num_frames) or _frames_per_row(ids, videos, self.model.num_image_token)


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
