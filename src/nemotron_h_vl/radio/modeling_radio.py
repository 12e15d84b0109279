"""The C-RADIO vision encoder: a ViT on timm's blocks, with a position table that is resampled to the input."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers.attention import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from nemotron_h_vl.hf.modules import attention_implementation
from nemotron_h_vl.hf.strict_loading import StrictPreTrainedModel
from nemotron_h_vl.layers.attention import attend
from nemotron_h_vl.ops.attention_native import self_attention_on_cpu
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.radio.configuration_radio import RADIOConfig


class RadioOutput(NamedTuple):
    summary: Tensor  # (batch, summary tokens x width)
    features: Tensor  # (batch, patches, width), row by row


class RadioAttention(Attention):
    """timm's projections around transformers' attention interface."""

    is_causal = False
    attention_dropout = 0.0

    def __init__(self, config: RADIOConfig) -> None:
        super().__init__(config.sizes.hidden_size, config.sizes.num_attention_heads, qkv_bias=True)
        self.config = config

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        qkv = rearrange(self.qkv(x), "b l (qkv h d) -> b l qkv h d", qkv=3, h=self.num_heads)
        if qkv.is_cpu and attn_mask is None and attention_implementation(self.config) == "sdpa":
            attended = self_attention_on_cpu(qkv)
        else:
            query, key, value = rearrange(qkv, "b l qkv h d -> qkv b h l d")
            attended, _ = attend(self, query, key, value, attn_mask)
        output: Tensor = self.proj(attended.flatten(2))
        return output


class RadioBlock(Block, GradientCheckpointingLayer):
    attention_class: type[RadioAttention] = RadioAttention

    def __init__(self, config: RADIOConfig) -> None:
        width, _, heads, mlp_width = config.sizes
        mlp_ratio = (mlp_width + 0.5) / width  # timm multiplies back and rounds down
        super().__init__(width, heads, mlp_ratio, norm_layer=partial(nn.LayerNorm, eps=1e-6))  # type: ignore[arg-type]
        self.attn = self.attention_class(config)


class PrefixTokens(nn.Module):
    """Puts the class tokens and registers in front of the patches."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        self.token = nn.Parameter(torch.empty(count, width))

    def forward(self, patches: Tensor) -> Tensor:
        return torch.cat([self.token.expand(len(patches), -1, -1), patches], dim=1)


class PatchGenerator(nn.Module):
    def __init__(self, config: RADIOConfig) -> None:
        super().__init__()
        self.config = config
        width = config.sizes.hidden_size
        self.embedder = nn.Linear(3 * config.patch_size**2, width, bias=False)
        self.pos_embed = nn.Parameter(torch.empty(1, config.position_grid**2, width))
        self.cls_token = PrefixTokens(config.num_prefix_tokens, width)

    def forward(self, pixels: Tensor, content_size: Sequence[int] | None = None) -> Tensor:
        """(batch, 3, height, width) -> (batch, prefix tokens + patches, width)."""
        size = self.config.patch_size
        patches = rearrange(pixels.to(self.pos_embed), "b c (r y) (q x) -> b r q (c y x)", y=size, x=size)
        table = rearrange(self.pos_embed.float(), "1 (r q) d -> 1 d r q", r=self.config.position_grid)
        grid = patches.shape[1:3]
        if content_size is None:
            table = self._crop(table, *grid)
        else:
            table = self._stretch(table, grid, content_size)
        positions = rearrange(table, "1 d r q -> r q d").to(patches.dtype)
        tokens: Tensor = self.cls_token((self.embedder(patches) + positions).flatten(1, 2))
        return tokens

    def _crop(self, table: Tensor, rows: int, columns: int) -> Tensor:
        """The table is resized to a square that covers the patches, and then cropped."""
        table = F.interpolate(table, max(rows, columns), mode="bilinear", align_corners=self.config.align_corners)
        return table[..., :rows, :columns]

    def _stretch(self, table: Tensor, grid: Sequence[int], content_size: Sequence[int]) -> Tensor:
        """The table is resized to cover the content, and read at each patch's centre. Padding gets the edge."""
        size = self.config.patch_size
        rows = math.ceil(content_size[0] / size)
        columns = math.ceil(content_size[1] / size)
        if min(rows, columns) == 1:
            table = F.adaptive_avg_pool2d(table, (rows, columns))
        else:
            table = F.interpolate(table, (rows, columns), mode="bilinear", antialias=True)
        table = self._read_at_centres(table.mT, grid[0], content_size[0]).mT
        return self._read_at_centres(table, grid[1], content_size[1])

    def _read_at_centres(self, table: Tensor, patches: int, length: int) -> Tensor:
        """Along the last axis, whose cells cover `length` pixels."""
        cells = table.shape[-1]
        centres = (torch.arange(patches, device=table.device) + 0.5) * self.config.patch_size
        places = (centres * cells / length - 0.5).clamp(0, cells - 1)
        before = table.index_select(-1, places.floor().long())
        after = table.index_select(-1, places.ceil().long())
        return before.lerp(after, places.frac())


class InputConditioner(nn.Module):
    """Normalises pixels from [0, 1] by the checkpoint's statistics."""

    norm_mean: Tensor
    norm_std: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("norm_mean", torch.empty(3, 1, 1, dtype=torch.float32))
        self.register_buffer("norm_std", torch.empty(3, 1, 1, dtype=torch.float32))

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels.to(self.norm_mean.device) - self.norm_mean) / self.norm_std


class RADIOModel(StrictPreTrainedModel):
    config: RADIOConfig
    _keys_to_ignore_on_load_unexpected = (r"\.summary_idxs$",)  # type: ignore[assignment]
    main_input_name = "pixel_values"
    _no_split_modules = ("PatchGenerator", "RadioBlock")  # type: ignore[assignment]
    _supports_sdpa = True
    _supports_flash_attn = True
    supports_gradient_checkpointing = True
    patch_generator_class: type[PatchGenerator] = PatchGenerator
    block_class: type[RadioBlock] = RadioBlock

    def __init__(self, config: RADIOConfig) -> None:
        super().__init__(config)
        blocks = nn.Sequential(*(self.block_class(config) for _ in range(config.sizes.num_hidden_layers)))
        vit = nn.Sequential(OrderedDict(patch_generator=self.patch_generator_class(config), blocks=blocks))
        self.radio_model = nn.ModuleDict({"input_conditioner": InputConditioner(), "model": vit})
        self.normalizes = True
        self.post_init()  # type: ignore[no-untyped-call]

    @property
    def min_resolution_step(self) -> int:
        """Height and width must be multiples of this."""
        return self.config.patch_size

    @property
    def blocks(self) -> nn.Module:
        return self.radio_model["model"].get_submodule("blocks")

    def make_preprocessor_external(self) -> nn.Module:
        """Take normalised pixels from now on. Returns the module that normalises, whose tensors stay in the model."""
        self.normalizes = False
        return self.radio_model["input_conditioner"]

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)  # type: ignore[no-untyped-call]
        if isinstance(module, PatchGenerator | PrefixTokens):
            for table in module.parameters(recurse=False):
                init.normal_(table, std=table.shape[-1] ** -0.5)
        elif isinstance(module, InputConditioner):
            init.copy_(module.norm_mean, torch.tensor(OPENAI_CLIP_MEAN, dtype=torch.float32).view(3, 1, 1))
            init.copy_(module.norm_std, torch.tensor(OPENAI_CLIP_STD, dtype=torch.float32).view(3, 1, 1))

    def forward(self, pixel_values: Tensor, content_size: Sequence[int] | None = None) -> RadioOutput:
        """pixel_values are (batch, 3, height, width), from 0 to 1 unless `make_preprocessor_external` was called.

        With `content_size`, the (height, width) inside the padding, positions are stretched over it as Parse has them.
        """
        shape = tuple(pixel_values.shape)
        step = self.min_resolution_step
        fits = len(shape) == 4 and shape[1] == 3 and shape[2] % step == 0 and shape[3] % step == 0
        if not (fits and pixel_values.is_floating_point()):
            raise ValueError(
                f"The vision encoder takes floats of shape (batch, 3, height, width), with sides that are multiples "
                f"of {step}; not {pixel_values.dtype} of shape {shape}."
            )
        if self.normalizes:
            pixel_values = self.radio_model["input_conditioner"](pixel_values)
        tokens = self.radio_model["model"].get_submodule("patch_generator")(pixel_values, content_size)
        with fast_products(tokens):
            tokens = self.blocks(tokens)
        summary = [tokens[:, i] for i, used in enumerate(self.config.class_tokens_in_summary) if used]
        return RadioOutput(torch.cat(summary, dim=1), tokens[:, self.config.num_prefix_tokens :])
