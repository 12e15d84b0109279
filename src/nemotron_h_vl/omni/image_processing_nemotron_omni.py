"""Images and frames -> normalised patches, at about their own size and shape."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from transformers import BatchFeature
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from nemotron_h_vl.hf.configs import check_fixed
from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.media.images import Images, Picture, each_image
from nemotron_h_vl.media.limits import Limits, check_switch, positive_integer
from nemotron_h_vl.media.tiled import Tiled
from nemotron_h_vl.multimodal.image_settings import LimitedImageProcessor
from nemotron_h_vl.omni.grids import FRAMES_PER_PAIR, MERGE_SIZE, Grid, count_pairs, frame_grid, image_grid
from nemotron_h_vl.prompts.foreign_options import FOREIGN_OPTIONS, Fixed, without_foreign

if TYPE_CHECKING:  # saving follows imports, and a pipeline saves this class but not the processor that AUTO_MAP names
    from nemotron_h_vl.omni.processing_nemotron_omni import NemotronH_Nano_Omni_Reasoning_V3Processor  # noqa: F401

AUTO_MAP = {
    "AutoImageProcessor": "image_processing_nemotron_omni.NemotronH_Nano_Omni_Reasoning_V3ImageProcessor",
    "AutoProcessor": "processing_nemotron_omni.NemotronH_Nano_Omni_Reasoning_V3Processor",
}
PATCHES_PER_TILE = 1024  # for `max_total_tiles`: the same memory as one of Nano's
NO_TILES = {"max_num_tiles": Fixed(None, "this model does not tile an image, and max_num_patches bounds its size")}
PATCH_COUNTS = ("min_num_patches", "max_num_patches", "video_target_num_patches")


class ImageSettings(TypedDict, total=False):
    """What `from_pretrained` can override, with the limits."""

    min_num_patches: int
    max_num_patches: int
    video_target_num_patches: int
    video_maintain_aspect_ratio: bool
    norm_mean: Sequence[float]
    norm_std: Sequence[float]
    for_vllm: bool


ImageSettings.__annotations__.update(Limits.__annotations__)


class NemotronH_Nano_Omni_Reasoning_V3ImageProcessor(SavesCode, LimitedImageProcessor):
    """Resizes an image once, to between `min_num_patches` and `max_num_patches`."""

    model_input_names: ClassVar[list[str]] = ["pixel_values", "image_grid_thw"]  # type: ignore[misc]
    own_auto_map = AUTO_MAP
    valid_kwargs = ImageSettings  # type: ignore[assignment]

    def __init__(
        self,
        min_num_patches: int = 1024,
        max_num_patches: int = 13312,
        video_target_num_patches: int = 1024,
        video_maintain_aspect_ratio: bool = True,
        norm_mean: Sequence[float] = tuple(OPENAI_CLIP_MEAN),
        norm_std: Sequence[float] = tuple(OPENAI_CLIP_STD),
        patch_size: int = 16,
        for_vllm: bool = False,
        **other_saved_keys: Any,
    ) -> None:
        super().__init__(for_vllm, **other_saved_keys)
        self.min_num_patches = min_num_patches
        self.max_num_patches = max_num_patches
        self.video_target_num_patches = video_target_num_patches
        self.video_maintain_aspect_ratio = video_maintain_aspect_ratio
        self.norm_mean = list(norm_mean)
        self.norm_std = list(norm_std)
        self.patch_size = patch_size
        check_fixed(self, {"downsample_ratio": 1 / MERGE_SIZE, "rescale_factor": 1 / 255})

    def __setattr__(self, name: str, value: object) -> None:
        if name in PATCH_COUNTS:
            value = check_patch_count(name, value)
        if name == "video_maintain_aspect_ratio":
            check_switch(name, value)
        if name in NO_TILES and value != getattr(Limits, name):
            without_foreign({name: value}, NO_TILES)
        super().__setattr__(name, value)

    def preprocess(
        self, images: Images, max_num_patches: int | None = None, return_tensors: str | None = None, **limits: Any
    ) -> BatchFeature:
        """`pixel_values` (patches, 3 x size x size) for all images, and `image_grid_thw`: 1, rows, columns for each."""
        in_force = self.limits(**without_foreign(limits, FOREIGN_OPTIONS | NO_TILES))
        pictures = [Picture(image, in_force) for image in each_image(images)]
        if not pictures:
            raise ValueError("There are no images to process.")
        total = sum(count_tiles(self.grid_of_image(*picture.size, max_num_patches).patches) for picture in pictures)
        in_force.enforce("max_total_tiles", total, f"The images make {total:,} tiles", "lower max_num_patches")
        media = [self.resize_picture(picture, max_num_patches) for picture in pictures]
        return BatchFeature(self.cut_patches(media), tensor_type=return_tensors)

    def grid_of_image(self, width: int, height: int, max_num_patches: int | None = None) -> Grid:
        most = (
            self.max_num_patches if max_num_patches is None else check_patch_count("max_num_patches", max_num_patches)
        )
        return image_grid(width, height, self.patch_size, self.min_num_patches, most)

    def grid_of_frame(self, width: int, height: int) -> Grid:
        return frame_grid(width, height, self.video_target_num_patches, self.video_maintain_aspect_ratio)

    def grid_of(self, item: Tiled) -> Grid:
        height, width = item.tiles.shape[2:]
        return Grid(height // self.patch_size, width // self.patch_size)

    def empty_frames(self, count: int, grid: Grid) -> Tensor:
        shape = (count, 3, grid.rows * self.patch_size, grid.columns * self.patch_size)
        return torch.empty(shape, dtype=torch.float32, device="cpu")

    def resize_picture(self, picture: Picture, max_num_patches: int | None) -> Tiled:
        rgb = picture.read()
        height, width, _ = rgb.shape
        resized = self.empty_frames(1, self.grid_of_image(width, height, max_num_patches))
        self.resize_into(resized[0], rgb)
        return Tiled(kind="image", tiles=resized)

    def resize_into(self, frame: Tensor, rgb: np.ndarray) -> None:
        """(height, width, 3) -> normalised, a channel at a time. As published, nothing is rounded or clamped."""
        for channel, (mean, std) in enumerate(zip(self.norm_mean, self.norm_std, strict=True)):
            plane = torch.from_numpy(rgb[..., channel].astype(np.float32))[None, None]
            resized = F.interpolate(plane, frame.shape[1:], mode="bicubic", antialias=True)[0, 0]
            frame[channel] = ((resized / 255 if rgb.dtype == np.uint8 else resized) - mean) / std

    def cut_patches(self, media: Sequence[Tiled]) -> dict[str, Tensor]:
        """The model's arguments for images and videos. A video's odd last frame is doubled."""
        size = self.patch_size
        counts = [1 if item.kind == "image" else FRAMES_PER_PAIR * count_pairs(len(item)) for item in media]
        grids = [(frames, *self.grid_of(item)) for frames, item in zip(counts, media, strict=True)]
        lengths = [frames * rows * columns for frames, rows, columns in grids]
        patches = torch.empty(sum(lengths), 3 * size * size, dtype=torch.float32, device="cpu")
        for item, grid, room in zip(media, grids, patches.split(lengths), strict=True):
            frames = room.view(*grid, 3, size, size)
            frames[: len(item)] = rearrange(item.tiles, "t c (r y) (q x) -> t r q c y x", y=size, x=size)
            frames[len(item) :] = frames[len(item) - 1]
        return {"pixel_values": patches, "image_grid_thw": torch.tensor(grids, device="cpu")}


class NemotronH_Omni_Reasoning_V3ImageProcessor(NemotronH_Nano_Omni_Reasoning_V3ImageProcessor):
    """The same, under the name in Super VL's files. By that name, transformers would otherwise load its own class."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return NemotronH_Nano_Omni_Reasoning_V3ImageProcessor(*args, **kwargs)


def count_tiles(patches: int) -> int:
    return -(-patches // PATCHES_PER_TILE)


def check_patch_count(name: str, value: object) -> int:
    count = positive_integer(name, value)
    if count < MERGE_SIZE**2:
        raise ValueError(f"{name} is {count}, and one token takes {MERGE_SIZE**2} patches.")
    return count
