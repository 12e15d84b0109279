"""Pages -> Parse's normalised patches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypedDict

import numpy as np
import torch
from einops import rearrange
from PIL import Image, ImageOps
from torch import Tensor
from transformers import BatchFeature
from transformers.image_processing_utils import BaseImageProcessor
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from nemotron_h_vl.hf.configs import check_fixed
from nemotron_h_vl.hf.remote_code import SavesCode
from nemotron_h_vl.media.images import Images, Picture, each_image
from nemotron_h_vl.media.limits import FILE_LIMITS, Limits, check_limit, file_limits, positive_integer
from nemotron_h_vl.parse.configuration_nemotron_parse import EARLIER_RELEASE, MERGED_PATCHES

if TYPE_CHECKING:  # saving follows imports, and a pipeline saves this class but not the processor that AUTO_MAP names
    from nemotron_h_vl.parse.processing_nemotron_parse import NemotronParseProcessor  # noqa: F401

AUTO_MAP = {
    "AutoImageProcessor": "image_processing_nemotron_parse.NemotronParseImageProcessor",
    "AutoProcessor": "processing_nemotron_parse.NemotronParseProcessor",
}
PATCH = 16
WIDTH_STEP = PATCH * MERGED_PATCHES  # the pixels across one visual token
# Published keys that have one supported value. vLLM looks for them.
FIXED_OPTIONS: dict[str, Any] = {
    "do_normalize": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "navit_packing": True,
    "navit_padding_mode": "top_left_white",
    "navit_coordinate_frame": "content_normalized",
}


class PageSettings(TypedDict, total=False):
    """What `from_pretrained` can override, with the limits on a file."""

    final_size: Sequence[int]
    image_mean: Sequence[float]
    image_std: Sequence[float]


PageSettings.__annotations__.update({name: Limits.__annotations__[name] for name in FILE_LIMITS})


class NemotronParseImageProcessor(SavesCode, BaseImageProcessor):
    """Shrinks a page to fit `final_size`, which is (height, width), and pads it with white to whole visual rows."""

    model_input_names: ClassVar[list[str]] = ["pixel_values", "image_sizes", "content_sizes"]  # type: ignore[misc]
    valid_kwargs = PageSettings  # type: ignore[assignment]

    def __init__(
        self,
        final_size: Sequence[int] = (2048, 1664),
        image_mean: Sequence[float] = tuple(OPENAI_CLIP_MEAN),
        image_std: Sequence[float] = tuple(OPENAI_CLIP_STD),
        **other_saved_keys: Any,
    ) -> None:
        limits = {name: other_saved_keys.pop(name, None) for name in FILE_LIMITS}
        other_saved_keys.pop("size", None)  # repeats final_size
        super().__init__(**(FIXED_OPTIONS | other_saved_keys))
        check_fixed(self, FIXED_OPTIONS)
        self.final_size = final_size
        self.image_mean = list(image_mean)
        self.image_std = list(image_std)
        for name, value in limits.items():
            if value is not None:
                setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "final_size":
            value = _height_and_width(name, value)
        if name in FILE_LIMITS:
            value = check_limit(name, value)
        super().__setattr__(name, value)

    @property
    def _limits(self) -> dict[str, Any]:
        """Those that were set."""
        return {name: getattr(self, name) for name in FILE_LIMITS if hasattr(self, name)}

    @classmethod
    def from_dict(cls, image_processor_dict: dict[str, Any], **kwargs: Any) -> Any:
        if not image_processor_dict.get("navit_packing"):
            raise ValueError(EARLIER_RELEASE)
        return super().from_dict(image_processor_dict, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"auto_map": dict(AUTO_MAP)}

    def preprocess(
        self, images: Images, content_hw: Sequence[int] | None = None, return_tensors: str | None = None, **limits: Any
    ) -> BatchFeature:
        """`pixel_values` (patches of all pages, 768), and each page's (height, width) with and without its padding, as
        `image_sizes` and `content_sizes`. With `content_hw`, the latter, the one page is already fitted and padded.
        """
        limits_in_force = file_limits(self._limits | limits)
        pictures = [Picture(image, limits_in_force) for image in each_image(images)]
        if not pictures or (content_hw is not None and len(pictures) > 1):
            raise ValueError(f"There are {len(pictures)} pages. Give one or more; with content_hw, exactly one.")
        patches = []
        padded_sizes = []
        content_sizes = []
        for picture in pictures:
            page = _as_8_bits(picture.read())
            if content_hw is None:
                page = self._shrink_to_fit(page)
                content = [page.height, page.width]
                page = _pad_with_white(page)
            else:
                content = _height_and_width("content_hw", content_hw)
                _check_padded(page, content)
            patches.append(self._cut(page))
            padded_sizes.append([page.height, page.width])
            content_sizes.append(content)
        output = {"pixel_values": torch.cat(patches), "image_sizes": padded_sizes, "content_sizes": content_sizes}
        return BatchFeature(output, tensor_type=return_tensors)

    def _shrink_to_fit(self, page: Image.Image) -> Image.Image:
        """The published arithmetic, except that the thinnest strip keeps one pixel."""
        max_height, max_width = self.final_size
        width, height = page.size
        aspect = width / height
        if height > max_height:
            height = max_height
            width = max(int(max_height * aspect), 1)
        if width > max_width:
            width = max_width
            height = max(int(max_width / aspect), 1)
        return page.resize((width, height), Image.Resampling.BILINEAR)

    def _cut(self, page: Image.Image) -> Tensor:
        pixels = torch.from_numpy(np.array(page)).float().div_(255)
        pixels -= pixels.new_tensor(self.image_mean)
        pixels /= pixels.new_tensor(self.image_std)
        return rearrange(pixels, "(r y) (q x) c -> (r q) (c y x)", y=PATCH, x=PATCH)


def _as_8_bits(rgb: np.ndarray) -> Image.Image:
    if rgb.dtype != np.uint8:
        rgb = (rgb * 255.0).round().astype(np.uint8)
    return Image.fromarray(rgb)


def _pad_with_white(page: Image.Image) -> Image.Image:
    right = -page.width % WIDTH_STEP
    bottom = -page.height % PATCH
    return ImageOps.expand(page, (0, 0, right, bottom), "white")


def _check_padded(page: Image.Image, content: list[int]) -> None:
    height, width = content
    has_whole_tokens = page.height % PATCH == 0 and page.width % WIDTH_STEP == 0
    if not has_whole_tokens or height > page.height or width > page.width:
        raise ValueError(
            f"With content_hw={content}, the page must hold that content, and its height and width must be "
            f"multiples of {PATCH} and {WIDTH_STEP}. They are {page.height} and {page.width}."
        )


def _height_and_width(name: str, value: Sequence[int]) -> list[int]:
    if np.shape(value) != (2,):
        raise ValueError(f"{name} is (height, width), not {value!r}.")
    return [positive_integer(name, side) for side in np.asarray(value).tolist()]
