"""transformers' Parakeet encoder, a conformer, made to give each clip the result that it has alone."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import ParakeetEncoder, ParakeetEncoderConfig

from nemotron_h_vl.ops.linear_cpu import fast_products
from nemotron_h_vl.sound.configuration_sound import SoundConfig
from nemotron_h_vl.sound.features import WINDOW, mel_filters, tokens_of_clip

SIZES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "intermediate_size",
    "conv_kernel_size",
    "convolution_bias",
    "subsampling_conv_channels",
    "subsampling_conv_kernel_size",
    "subsampling_conv_stride",
    "subsampling_factor",
    "num_mel_bins",
)
DROPOUTS = ("dropout", "dropout_positions", "activation_dropout", "attention_dropout", "layerdrop")


class StoredFeaturizer(nn.Module):
    """The checkpoint's 16-bit copies of the filters and the window. They are only kept, to be saved again."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fb", torch.tensor(mel_filters().T[None].copy(), dtype=torch.get_default_dtype()))
        self.register_buffer("window", torch.hann_window(WINDOW, periodic=False))


class SoundEncoder(nn.Module):
    _no_split_modules = ("ParakeetEncoderBlock",)

    def __init__(self, config: SoundConfig) -> None:
        super().__init__()
        settings = {name: getattr(config, name) for name in SIZES}
        settings |= {name: getattr(config, name, 0.0) for name in DROPOUTS}
        # Always SDPA: flash attention cannot add the scores of the relative positions.
        parakeet = ParakeetEncoderConfig(
            attention_bias=False, scale_input=False, attn_implementation="sdpa", **settings
        )  # type: ignore[call-arg]
        self.encoder = ParakeetEncoder(parakeet)
        self.encoder.feature_extractor = nn.ModuleDict({"featurizer": StoredFeaturizer()})
        self.train()

    def train(self, mode: bool = True) -> Self:
        """BatchNorm keeps its stored statistics. A batch's own would mix its clips, and move even a frozen model."""
        super().train(mode)
        for module in self.modules():
            if isinstance(module, nn.BatchNorm1d):
                module.eval()
        return self

    def forward(self, clips: Sequence[Tensor]) -> Tensor:
        """The features of each clip (frames, mel bins) -> the tokens of all (tokens, width), clip after clip."""
        weight = self.encoder.subsampling.linear.weight
        device = clips[0].device if weight.is_meta else weight.device
        features = pad_sequence(list(clips), batch_first=True).to(device, self.encoder.dtype)
        lengths = torch.tensor([len(clip) for clip in clips], device=device)
        mask = torch.arange(features.shape[1], device=device) < lengths[:, None]
        with fast_products(features):
            hidden = self.encoder(features, mask, return_dict=True).last_hidden_state
        return torch.cat([row[: tokens_of_clip(len(clip))] for row, clip in zip(hidden, clips, strict=True)])
