"""Images and videos -> Nano's tiles."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from nemotron_h_vl.media.images import Picture
from nemotron_h_vl.media.tiled import Kind, Tiled
from nemotron_h_vl.media.videos import Video
from nemotron_h_vl.multimodal.reading import MediaReader, Opened, Size
from nemotron_h_vl.nano.image_processing import NemotronNanoVLV2ImageProcessor
from nemotron_h_vl.nano.video_processing import tile_videos

# For each kind, the argument that holds all its tiles, and the one that says how many each item has.
ARGUMENTS = {"image": ("pixel_values", "num_patches"), "video": ("pixel_values_videos", "video_num_frames")}


class TileReader(MediaReader):
    image_processor: NemotronNanoVLV2ImageProcessor
    shorten = "use less text, a lower max_num_tiles or fewer frames"

    def count_image_tokens(self, width: int, height: int) -> int:
        return self.image_processor.count_image_tokens(width, height, self.limits.max_num_tiles)

    def measure(self, item: Opened) -> Size:
        if item.kind == "image":
            tiles = self.image_processor.fewest_tiles(cast(Picture, item), self.limits)
        else:
            tiles = len(cast(Video, item))
        return Size(tiles, tiles * self.image_processor.num_image_token)

    def decode(self, item: Opened) -> Tiled:
        (decoded,), _ = self.decode_and_join([item])
        return decoded

    def decode_and_join(self, items: Sequence[Opened]) -> tuple[list[Tiled], dict[str, Any]]:
        """The tiles are cut straight into the model's arguments, and each item is a view of those."""
        pictures = [cast(Picture, item) for item in items if item.kind == "image"]
        videos = [cast(Video, item) for item in items if item.kind == "video"]
        output = self.image_processor.tile_pictures(pictures, self.limits) if pictures else {}
        if videos:
            output["pixel_values_videos"] = tile_videos(videos, self.image_processor)
            output["video_num_frames"] = [len(video) for video in videos]

        views = {}
        for kind, (tiles, counts) in ARGUMENTS.items():
            if tiles in output:
                views[kind] = iter(output[tiles].split(output[counts]))
        media = []
        for item in items:
            times = cast(Video, item).times if item.kind == "video" else None
            media.append(Tiled(kind=item.kind, tiles=next(views[item.kind]), times=times))
        return media, output

    def join(self, media: Sequence[Tiled]) -> dict[str, Tensor]:
        output = {}
        for kind, (tiles, counts) in ARGUMENTS.items():
            pieces = [item.tiles for item in media if item.kind == kind]
            if pieces:
                output[tiles] = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
                output[counts] = torch.tensor([len(piece) for piece in pieces])
        return output

    def settings_for(self, kind: Kind) -> tuple[object, ...]:
        processor = self.image_processor
        shared = (processor.image_size, processor.norm_mean, processor.norm_std)
        if kind == "image":
            return (*shared, processor.use_thumbnail, self.limits.max_num_tiles)
        return (*shared, processor.for_vllm, vars(self.sampling))
