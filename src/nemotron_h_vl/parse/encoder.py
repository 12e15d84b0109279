"""Parse's encoder: a page's patches -> C-RADIO -> neck -> the visual rows that stand ahead of the text."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.parse.configuration_nemotron_parse import MERGED_PATCHES, NemotronParseConfig
from nemotron_h_vl.radio.modeling_radio import RADIOModel


class Projection(nn.Module):
    """Stored as a convolution whose windows do not overlap, which is a matrix product."""

    def __init__(self, *shape: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias = nn.Parameter(torch.empty(shape[0])) if bias else None

    def forward(self, windows: Tensor) -> Tensor:
        return F.linear(windows, self.weight.flatten(1), self.bias)


class ParseEncoder(nn.Module):
    def __init__(self, config: NemotronParseConfig) -> None:
        super().__init__()
        width = config.decoder.d_model
        self.patch_size = config.encoder.patch_size
        self.model_encoder = RADIOModel(config.encoder)
        self.model_encoder.make_preprocessor_external()
        summarised = [index for index, used in enumerate(config.encoder.class_tokens_in_summary) if used]
        self.model_encoder.radio_model.register_buffer("summary_idxs", torch.tensor(summarised))
        self.conv1 = Projection(width, config.vision_spatial_dim, 1, bias=True)
        self.conv2 = Projection(width, width, 1, MERGED_PATCHES, bias=False)
        self.sum_proj = nn.Linear(config.vision_summary_dim, width)
        self.layer_norm1 = nn.LayerNorm(width, eps=1e-6)
        self.layer_norm2 = nn.LayerNorm(width, eps=1e-6)
        self.layer_norm3 = nn.LayerNorm(width, eps=1e-6)

    def forward(self, pixel_values: Tensor, image_sizes: Tensor | None, content_sizes: Tensor | None) -> list[Tensor]:
        """Each page's rows (rows, width). The pages go through one at a time, so none can see another."""
        sizes, contents = self._read_sizes(pixel_values, image_sizes, content_sizes)
        pages = pixel_values.split([height * width // self.patch_size**2 for height, width in sizes])
        return [self._encode(*page) for page in zip(pages, sizes, contents, strict=True)]

    def _encode(self, patches: Tensor, size: list[int], content_size: list[int]) -> Tensor:
        side = self.patch_size
        pixels = rearrange(patches, "(r q) (c y x) -> 1 c (r y) (q x)", r=size[0] // side, y=side, x=side)
        summary, features = self.model_encoder(pixels, content_size)
        with fast_products(features):
            features = self.layer_norm1(self.conv1(features))
            runs = rearrange(features, "1 (n t) d -> n (d t)", t=MERGED_PATCHES)
            rows = self.layer_norm2(self.conv2(runs))
        summary_row = self.layer_norm3(self.sum_proj(summary))
        return torch.cat([rows, summary_row.to(rows)])

    def _read_sizes(
        self, pixel_values: Tensor, image_sizes: Tensor | None, content_sizes: Tensor | None
    ) -> tuple[list[list[int]], list[list[int]]]:
        if image_sizes is None or content_sizes is None:
            raise ValueError("pixel_values need image_sizes and content_sizes. Pass all that the processor returns.")
        sizes = torch.as_tensor(image_sizes).cpu()
        contents = torch.as_tensor(content_sizes).cpu()
        if not self._are_patches_of(pixel_values, sizes, contents):
            raise ValueError(
                f"pixel_values of shape {tuple(pixel_values.shape)} are not the patches of pages with image_sizes "
                f"{sizes.tolist()} and content_sizes {contents.tolist()}. Pass them as the processor returns them."
            )
        return sizes.tolist(), contents.tolist()

    def _are_patches_of(self, pixel_values: Tensor, sizes: Tensor, contents: Tensor) -> bool:
        """`sizes` and `contents` should each have a (height, width) for every page."""
        if sizes.shape != (len(sizes), 2) or contents.shape != sizes.shape:
            return False
        side = self.patch_size
        content_fits = ((contents > 0) & (contents <= sizes)).all()
        has_whole_rows = (sizes % torch.tensor([side, side * MERGED_PATCHES]) == 0).all()
        patches = int(sizes.prod(dim=1).sum()) // side**2
        return bool(content_fits and has_whole_rows) and pixel_values.shape == (patches, 3 * side**2)
