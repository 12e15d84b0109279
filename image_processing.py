"""Images -> normalised tiles."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, TypedDict

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from transformers import BatchFeature
from transformers.image_processing_utils import BaseImageProcessor
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from .image_io import ImageSource, read_pixels
from .tiling import Grid, choose_grid, fullest_grid, positive_integer, tokens_per_tile

AUTO_MAP = {
    "AutoImageProcessor": "image_processing.NemotronNanoVLV2ImageProcessor",
    "AutoProcessor": "processing_nemotron_h_vl.NemotronNanoVLV2Processor",
}


class ImageSettings(TypedDict, total=False):
    """What `from_pretrained` can override."""

    image_size: int
    max_num_tiles: int
    use_thumbnail: bool
    norm_mean: Sequence[float]
    norm_std: Sequence[float]
    patch_size: int
    downsample_ratio: float


def each_image(images: Any) -> Iterator[ImageSource]:
    """The images in one image, a list, a list of lists or a four-axis array."""
    if isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4:
        for item in images:
            yield from each_image(item)
    elif images is not None:
        yield images


class NemotronNanoVLV2ImageProcessor(BaseImageProcessor):
    """Stretches an image over at most `max_num_tiles` square tiles, and adds a thumbnail if there are several."""

    model_input_names: ClassVar[list[str]] = ["pixel_values", "num_patches"]  # type: ignore[misc]
    valid_kwargs = ImageSettings  # type: ignore[assignment]
    _auto_class = "AutoImageProcessor"  # makes save_pretrained copy this code

    def __init__(
        self,
        image_size: int = 512,
        max_num_tiles: int = 12,
        use_thumbnail: bool = True,
        norm_mean: Sequence[float] = tuple(OPENAI_CLIP_MEAN),
        norm_std: Sequence[float] = tuple(OPENAI_CLIP_STD),
        patch_size: int = 16,
        downsample_ratio: float = 0.5,
        **other_saved_keys: Any,
    ) -> None:
        other_saved_keys.pop("num_image_token", None)  # follows from the sizes
        super().__init__(**other_saved_keys)
        self.image_size, self.patch_size, self.downsample_ratio = image_size, patch_size, downsample_ratio
        self.max_num_tiles, self.use_thumbnail = max_num_tiles, use_thumbnail
        self.norm_mean, self.norm_std = list(norm_mean), list(norm_std)
        tokens_per_tile(image_size, patch_size, downsample_ratio)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, positive_integer(name, value) if name == "max_num_tiles" else value)

    @property
    def num_image_token(self) -> int:
        """Tokens per tile."""
        return tokens_per_tile(self.image_size, self.patch_size, self.downsample_ratio)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"auto_map": dict(AUTO_MAP)}

    def preprocess(
        self, images: Any, max_num_tiles: int | None = None, return_tensors: str | None = None
    ) -> BatchFeature:
        """`pixel_values` (tiles, 3, size, size) for all images, and `num_patches`, the number of tiles of each."""
        limit = self.tile_limit(max_num_tiles)
        tiles = [self._cut_tiles(read_pixels(image), limit) for image in each_image(images)]
        if not tiles:
            raise ValueError("There are no images to process.")
        pixels = torch.cat(tiles)
        mean, std = (pixels.new_tensor(values)[:, None, None] for values in (self.norm_mean, self.norm_std))
        data = {"pixel_values": pixels.sub_(mean).div_(std), "num_patches": [len(each) for each in tiles]}
        return BatchFeature(data, tensor_type=return_tensors)

    def _cut_tiles(self, pixels: Tensor, limit: int) -> Tensor:
        grid = choose_grid(pixels.shape[2], pixels.shape[1], self.image_size, limit)
        tiles = rearrange(self._resize(pixels, grid), "1 c (r y) (q x) -> (r q) c y x", r=grid.rows, q=grid.columns)
        if grid.count_tiles(self.use_thumbnail) == len(tiles):
            return tiles
        return torch.cat([tiles, self._resize(pixels, Grid(1, 1))])

    def _resize(self, pixels: Tensor, grid: Grid) -> Tensor:
        """As published: in float32, and neither rounded nor clamped, so values overshoot [0, 1]."""
        size = (grid.rows * self.image_size, grid.columns * self.image_size)
        return F.interpolate(pixels[None], size, mode="bicubic", antialias=True, align_corners=False)

    def tile_limit(self, max_num_tiles: int | None) -> int:
        """The limit in force for a call with this argument."""
        return self.max_num_tiles if max_num_tiles is None else positive_integer("max_num_tiles", max_num_tiles)

    def count_image_tokens(self, width: int, height: int, max_num_tiles: int | None = None) -> int:
        size = positive_integer("width", width), positive_integer("height", height)
        grid = choose_grid(*size, self.image_size, self.tile_limit(max_num_tiles))
        return grid.count_tiles(self.use_thumbnail) * self.num_image_token

    def largest_image_size(self, max_num_tiles: int | None = None) -> tuple[int, int]:
        grid = fullest_grid(self.tile_limit(max_num_tiles))
        return grid.columns * self.image_size, grid.rows * self.image_size
