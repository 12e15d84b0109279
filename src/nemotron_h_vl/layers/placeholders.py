"""Which embedding of which tile or frame belongs in each `<image>` and `<video>` position."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nemotron_h_vl.layers.pruning import measure_change, select_tokens

Embed = Callable[[Tensor], Tensor]  # (tiles, 3, size, size) -> (tiles, tokens per tile, hidden size)
TILES_PER_CALL = 32
# Within one video, every frame is followed by the same three tokens: `</img>`, a newline and the start of "Frame".
TOKENS_AFTER_FRAME = 3


class Media(NamedTuple):
    """The arguments of `forward` and `generate` that concern pixels."""

    pixel_values: Tensor | None = None
    num_patches: Tensor | None = None
    pixel_values_videos: Tensor | None = None
    video_num_frames: Tensor | None = None
    video_pruning_rate: float | None = None
    image_flags: Tensor | None = None

    def flagged_tiles(self) -> Tensor | None:
        """Training code for the published model pads a batch with tiles that it flags 0."""
        if self.image_flags is None:
            return self.pixel_values
        flags, tiles = self.image_flags.flatten(), 0 if self.pixel_values is None else len(self.pixel_values)
        if len(flags) != tiles or ((flags != 0) & (flags != 1)).any():
            raise ValueError(f"image_flags must be a 0 or 1 for each of the {tiles} tiles, not {flags.tolist()}.")
        return None if self.pixel_values is None else self.pixel_values[flags.to(self.pixel_values.device) == 1]

    @property
    def has_pixels(self) -> bool:
        return any(pixels is not None and len(pixels) for pixels in (self.pixel_values, self.pixel_values_videos))


class Slots:
    """The positions (batch, length) that one kind of pixels fills, row after row.

    A cache already holds the first `covered` columns. The pixels may be those of all columns, or of the new ones.
    """

    def __init__(self, kind: str, is_slot: Tensor, covered: int, pixels: Tensor | None, tokens_per_tile: int) -> None:
        self.pixels = torch.empty(0) if pixels is None else pixels
        self.tokens_per_tile, self.new = tokens_per_tile, is_slot[:, covered:]
        given = len(self.pixels) * tokens_per_tile
        self.filled = is_slot if is_slot.sum() == given else self.new
        if self.filled.sum() != given:
            source = "tiles in pixel_values" if kind == "image" else "frames in pixel_values_videos"
            cached = f" ({int(self.new.sum())} of them past the cache)" if covered else ""
            raise ValueError(
                f"input_ids has {int(is_slot.sum())} {kind} tokens{cached}, but the {len(self.pixels)} {source} fill "
                f"{given}. Pass the ids and the pixels from one call of the processor."
            )
        numbers = self.filled.flatten().cumsum(0).view_as(self.filled) - 1
        # For each new slot, its embedding's index among those of all the pixels, and its row and column.
        self.wanted, self.places = numbers[:, -self.new.shape[1] :][self.new].cpu(), self.new.nonzero().cpu()

    def fill_images(self, embeds: Tensor, embed: Embed) -> None:
        """Write the new slots of embeds (batch, new positions, size). The tower sees only the tiles that they need."""
        if len(self.wanted):
            for tiles in (self.wanted // self.tokens_per_tile).unique().split(TILES_PER_CALL):
                self._fill(embeds, embed, tiles)

    def fill_videos(self, embeds: Tensor, embed: Embed, frame_counts: list[int], rate: float) -> Tensor | None:
        """The same for frames. Returns which positions pruning keeps, or None for all. Each video has a budget."""
        if not rate:
            self.fill_images(embeds, embed)
            return None
        kept = torch.ones(len(self.pixels), self.tokens_per_tile, dtype=torch.bool)
        for video in torch.arange(len(self.pixels)).split(frame_counts):
            if torch.isin(self.wanted // self.tokens_per_tile, video).any():
                changes, previous = [], None
                for frames in video.split(TILES_PER_CALL):
                    features = self._fill(embeds, embed, frames)
                    changes.append(measure_change(features, previous))
                    previous = features[-1].clone()
                    del features
                kept[video] = select_tokens(torch.cat(changes), rate).cpu()
        return (~self.new).masked_scatter(self.new, kept.flatten()[self.wanted].to(self.new.device))

    def _fill(self, embeds: Tensor, embed: Embed, tiles: Tensor) -> Tensor:
        """Embed these tiles, whose indices ascend, and write the slots that come from them."""
        tile, token = self.wanted // self.tokens_per_tile, self.wanted % self.tokens_per_tile
        own = torch.isin(tile, tiles)
        # Sent ahead of the tower: a copy from the host waits for the device's work.
        indices = torch.stack([*self.places[own].T, torch.searchsorted(tiles, tile[own]), token[own]])
        row, column, source, token = indices.to(embeds.device)
        features = embed(self.pixels[tiles])
        embeds[row, column] = features.to(embeds)[source, token]
        return features

    def frames_per_row(self, input_ids: Tensor, rate: float) -> list[int]:
        """Scripts for the published model give no frame counts, and have one video in a row."""
        for row, (ids, slots) in enumerate(zip(input_ids[:, -self.filled.shape[1] :], self.filled, strict=True)):
            ends = (slots.nonzero()[self.tokens_per_tile - 1 :: self.tokens_per_tile, 0] + 1).tolist()
            if rate and len({tuple(ids[end : end + TOKENS_AFTER_FRAME].tolist()) for end in ends[:-1]}) > 1:
                raise ValueError(
                    f"Row {row} seems to hold several videos, and each is pruned by itself. Pass video_num_frames, "
                    "as the processor returns it."
                )
        return [count // self.tokens_per_tile for count in self.filled.sum(dim=1).tolist()]


def check_counts(name: str, counts: Tensor | None, pixels_name: str, pixels: Tensor | None) -> list[int] | None:
    """The tiles of each image, or the frames of each video, as a list."""
    if counts is None:
        return None
    listed: list[int] = torch.as_tensor(counts).flatten().tolist()
    if sum(listed) != (tiles := 0 if pixels is None else len(pixels)):
        # transformers' pipeline keeps only the first frame of each video when it makes a batch.
        hint = " In a pipeline, videos need batch_size=1." if name == "video_num_frames" else ""
        raise ValueError(f"{name} adds up to {sum(listed)} tiles, but {pixels_name} has {tiles}.{hint}")
    return listed
