"""C-RADIO for images of many sizes and for pairs of frames. Their patches are packed into one sequence."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from nemotron_h_vl.layers.attention import attend
from nemotron_h_vl.omni.configuration_nemotron_omni import OmniVisionConfig
from nemotron_h_vl.omni.grids import FRAMES_PER_PAIR
from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.radio.modeling_radio import PatchGenerator, RadioAttention, RadioBlock, RADIOModel


class Run(NamedTuple):
    """Neighbouring items of one shape, which attention takes as a batch."""

    items: int
    length: int  # of each, with its prefix tokens


class PairPatchGenerator(PatchGenerator):
    def __init__(self, config: OmniVisionConfig) -> None:
        super().__init__(config)
        self.video_embedder = nn.Linear(FRAMES_PER_PAIR * self.embedder.in_features, self.embedder.out_features, False)

    def forward(self, batches: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        """Each is (items, frames, rows, columns, values of a patch) -> (tokens of all, width)."""
        tokens = []
        for batch in batches:
            _, frames, rows, columns, _ = batch.shape
            embedder = self.embedder if frames == 1 else self.video_embedder
            patches = rearrange(batch.to(self.pos_embed), "b t r q p -> b (r q) (t p)")
            tokens.append(self.cls_token(embedder(patches) + self._positions(rows, columns)).flatten(0, 1))
        return torch.cat(tokens)

    def _positions(self, rows: int, columns: int) -> Tensor:
        """As `_crop` gives them, without making the square first: for a long screenshot that would take gigabytes."""
        table = rearrange(self.pos_embed.float(), "1 (r q) d -> d r q", r=self.config.position_grid)
        side = max(rows, columns) * self.config.patch_size
        if rows < columns:  # the shorter side first
            table = self._read_at_centres(self._read_at_centres(table.mT, rows, side).mT, columns, side)
        else:
            table = self._read_at_centres(self._read_at_centres(table, columns, side).mT, rows, side).mT
        return rearrange(table, "d r q -> (r q) d").to(self.pos_embed.dtype)


class PackedAttention(RadioAttention):
    def forward(self, x: Tensor, runs: Sequence[Run]) -> Tensor:  # type: ignore[override]
        """x is (tokens, width). Each item attends only to itself."""
        attended = []
        for run, qkv in zip(runs, _split(self.qkv(x), runs), strict=True):
            query, key, value = rearrange(qkv, "(b l) (qkv h d) -> qkv b h l d", b=run.items, qkv=3, h=self.num_heads)
            heads, _ = attend(self, query, key, value)
            attended.append(rearrange(heads, "b l h d -> (b l) (h d)"))
        output: Tensor = self.proj(torch.cat(attended))
        return output


class PackedBlock(RadioBlock):
    attention_class = PackedAttention

    def forward(self, x: Tensor, runs: Sequence[Run]) -> Tensor:  # type: ignore[override]
        x = x + self.attn(self.norm1(x), runs)
        output: Tensor = x + self.mlp(self.norm2(x))
        return output


class OmniVisionModel(RADIOModel):
    config: OmniVisionConfig
    patch_generator_class = PairPatchGenerator
    block_class = PackedBlock
    _no_split_modules = ("PairPatchGenerator", "PackedBlock")

    def __init__(self, config: OmniVisionConfig) -> None:
        super().__init__(config)
        summary = getattr(config, "summary_idxs", None)
        if summary is not None:  # unused, but in Super VL's files
            self.register_buffer("summary_idxs", torch.tensor(summary))

    def forward(self, items: Sequence[Tensor]) -> list[Tensor]:  # type: ignore[override]
        """An item is an image or a pair, as normalised patches (frames, rows, columns, values of a patch).

        Returns (items, rows, columns, width) for each run of items of one shape.
        """
        batches = [torch.stack(list(same)) for _, same in groupby(items, key=lambda item: item.shape)]
        prefix = self.config.num_prefix_tokens
        runs = [Run(len(batch), prefix + batch.shape[2] * batch.shape[3]) for batch in batches]
        vit = self.radio_model["model"]
        tokens = vit.get_submodule("patch_generator")(batches)
        with fast_products(tokens):
            for block in vit.get_submodule("blocks").children():
                tokens = block(tokens, runs)

        features = []
        for batch, run, own in zip(batches, runs, _split(tokens, runs), strict=True):
            patches = own.unflatten(0, run)[:, prefix:]
            features.append(patches.unflatten(1, batch.shape[2:4]))
        return features


def _split(tokens: Tensor, runs: Sequence[Run]) -> Sequence[Tensor]:
    return list(tokens.split([run.items * run.length for run in runs]))
