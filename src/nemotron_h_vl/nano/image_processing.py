"""Images -> normalised tiles."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict, cast

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from transformers import BatchFeature
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.media.images import Images, Picture, open_images
from nemotron_h_vl.media.limits import Limits, positive_integer
from nemotron_h_vl.media.tiled import Tiled, is_tiled
from nemotron_h_vl.multimodal.image_settings import LimitedImageProcessor
from nemotron_h_vl.nano.tiling import Grid, choose_grid, fullest_grid, tokens_per_tile
from nemotron_h_vl.prompts.foreign_options import NANO_OPTIONS, without_foreign

if TYPE_CHECKING:  # saving follows imports, and a pipeline saves this class but not the processor that AUTO_MAP names
    from nemotron_h_vl.nano.processing_nemotron_h_vl import NemotronNanoVLV2Processor  # noqa: F401

AUTO_MAP = {
    "AutoImageProcessor": "image_processing.NemotronNanoVLV2ImageProcessor",
    "AutoProcessor": "processing_nemotron_h_vl.NemotronNanoVLV2Processor",
}


class ImageSettings(TypedDict, total=False):
    """What `from_pretrained` can override, with the limits."""

    image_size: int
    use_thumbnail: bool
    norm_mean: Sequence[float]
    norm_std: Sequence[float]
    patch_size: int
    downsample_ratio: float
    for_vllm: bool


ImageSettings.__annotations__.update(Limits.__annotations__)


class NemotronNanoVLV2ImageProcessor(SavesCode, LimitedImageProcessor):
    """Stretches an image over at most `max_num_tiles` square tiles, and adds a thumbnail if there are several."""

    model_input_names: ClassVar[list[str]] = ["pixel_values", "num_patches"]  # type: ignore[misc]
    own_auto_map = AUTO_MAP
    valid_kwargs = ImageSettings  # type: ignore[assignment]

    def __init__(
        self,
        image_size: int = 512,
        max_num_tiles: int = 12,
        use_thumbnail: bool = True,
        norm_mean: Sequence[float] = tuple(OPENAI_CLIP_MEAN),
        norm_std: Sequence[float] = tuple(OPENAI_CLIP_STD),
        patch_size: int = 16,
        downsample_ratio: float = 0.5,
        for_vllm: bool = False,
        **other_saved_keys: Any,
    ) -> None:
        other_saved_keys.pop("num_image_token", None)  # follows from the sizes
        super().__init__(for_vllm, **other_saved_keys)
        self.image_size = image_size
        self.patch_size = patch_size
        self.downsample_ratio = downsample_ratio
        self.max_num_tiles = max_num_tiles
        self.use_thumbnail = use_thumbnail
        self.norm_mean = list(norm_mean)
        self.norm_std = list(norm_std)
        tokens_per_tile(image_size, patch_size, downsample_ratio)  # raises if the sizes do not fit together

    @property
    def num_image_token(self) -> int:
        """Tokens per tile."""
        return tokens_per_tile(self.image_size, self.patch_size, self.downsample_ratio)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"max_num_tiles": self.max_num_tiles}  # which the published file has

    def limits(self, **of_call: Any) -> Limits:
        limits = super().limits(**of_call)
        per_image = limits.max_num_tiles
        limits.enforce("max_total_tiles", per_image, f"max_num_tiles is {per_image:,}", "lower max_num_tiles")
        return limits

    def preprocess(
        self, images: Images, max_num_tiles: int | None = None, return_tensors: str | None = None, **other_limits: Any
    ) -> BatchFeature:
        """`pixel_values` (tiles, 3, size, size) for all images, and `num_patches`, the number of tiles of each."""
        limits = self.limits(max_num_tiles=max_num_tiles, **without_foreign(other_limits, NANO_OPTIONS))
        pictures = open_images(images, limits)
        if not pictures:
            raise ValueError("There are no images to process.")
        total = sum(self.fewest_tiles(picture, limits) for picture in pictures)
        limits.enforce("max_total_tiles", total, f"The images make {total:,} tiles", "lower max_num_tiles")
        return BatchFeature(self.tile_pictures(pictures, limits), tensor_type=return_tensors)

    def fewest_tiles(self, picture: Picture | Tiled, limits: Limits) -> int:
        """Whichever way EXIF turns it: some formats tell only once they are decoded."""
        return min(self._tile_counts(picture, limits))

    def _tile_counts(self, picture: Picture | Tiled, limits: Limits) -> tuple[int, int]:
        """As it is stored, and turned by a quarter."""
        if is_tiled(picture):
            return len(picture), len(picture)
        width, height = cast(Picture, picture).size
        stored = choose_grid(width, height, self.image_size, limits.max_num_tiles)
        turned = choose_grid(height, width, self.image_size, limits.max_num_tiles)
        return stored.count_tiles(self.use_thumbnail), turned.count_tiles(self.use_thumbnail)

    def tile_pictures(self, pictures: Sequence[Picture | Tiled], limits: Limits) -> dict[str, Any]:
        """The tiles are cut straight into the result, so that they are not held twice."""
        expected = [self._tile_counts(picture, limits)[0] for picture in pictures]
        all_tiles = self.empty_tiles(sum(expected))
        pieces = []
        for picture, room in zip(pictures, all_tiles.split(expected), strict=True):
            if is_tiled(picture):
                pieces.append(room.copy_(picture.tiles))
            else:
                pieces.append(self.cut_tiles(cast(Picture, picture).read(), limits.max_num_tiles, room))
        counts = [len(piece) for piece in pieces]
        if counts != expected:  # EXIF turned an image whose shape lies at the border between two grids
            all_tiles = torch.cat(pieces)
        return {"pixel_values": all_tiles, "num_patches": counts}

    def cut_tiles(self, rgb: np.ndarray, max_tiles: int, room: Tensor | None = None) -> Tensor:
        """(height, width, 3) -> normalised (tiles, 3, size, size), a channel at a time to spare memory.

        They are written into `room` if that has the right length.
        """
        height, width, _ = rgb.shape
        grid = choose_grid(width, height, self.image_size, max_tiles)
        total = grid.count_tiles(self.use_thumbnail)
        tiles = room if room is not None and len(room) == total else self.empty_tiles(total)
        count = grid.columns * grid.rows
        plane = np.empty((height, width), np.float32)
        for channel, (mean, std) in enumerate(zip(self.norm_mean, self.norm_std, strict=True)):
            plane[...] = rgb[..., channel]
            if rgb.dtype == np.uint8:
                plane /= 255
            self._resize_into(tiles[:count, channel], plane, grid)
            if total > count:  # the thumbnail
                self._resize_into(tiles[count:, channel], plane, Grid(1, 1))
            tiles[:, channel].sub_(mean).div_(tiles.new_tensor([std]))
        return tiles

    def empty_tiles(self, count: int) -> Tensor:
        return torch.empty(count, 3, self.image_size, self.image_size, dtype=torch.float32, device="cpu")

    def _resize_into(self, tiles: Tensor, plane: np.ndarray, grid: Grid) -> None:
        """As published: in float32, and neither rounded nor clamped, so values overshoot [0, 1]."""
        size = (grid.rows * self.image_size, grid.columns * self.image_size)
        image = torch.from_numpy(plane)[None, None]
        resized = F.interpolate(image, size, mode="bicubic", antialias=True, align_corners=False)
        by_place = tiles.unflatten(0, (grid.rows, grid.columns))
        by_place.copy_(rearrange(resized, "1 1 (r y) (q x) -> r q y x", r=grid.rows, q=grid.columns))

    def count_image_tokens(self, width: int, height: int, max_num_tiles: int | None = None) -> int:
        width = positive_integer("width", width)
        height = positive_integer("height", height)
        limits = self.limits(max_num_tiles=max_num_tiles)
        grid = choose_grid(width, height, self.image_size, limits.max_num_tiles)
        return grid.count_tiles(self.use_thumbnail) * self.num_image_token

    def largest_image_size(self, max_num_tiles: int | None = None) -> tuple[int, int]:
        limits = self.limits(max_num_tiles=max_num_tiles)
        grid = fullest_grid(limits.max_num_tiles)
        return grid.columns * self.image_size, grid.rows * self.image_size
