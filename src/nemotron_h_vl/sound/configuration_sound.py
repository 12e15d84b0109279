"""Sizes of the sound encoder and its projector."""

from typing import Any

from transformers import PreTrainedConfig

from nemotron_h_vl.hf.configs import check_fixed, check_multiple
from nemotron_h_vl.sound.features import FFT_SIZE, FRAMES_PER_TOKEN, HOP, MEL_BINS, PREEMPHASIS, WINDOW
from nemotron_h_vl.sound.files import SAMPLING_RATE

# The processor makes the features and counts the tokens without the config, so these have one supported value.
FIXED_OPTIONS = {
    "sampling_rate": SAMPLING_RATE,
    "num_mel_bins": MEL_BINS,
    "hop_length": HOP,
    "win_length": WINDOW,
    "n_fft": FFT_SIZE,
    "preemphasis": PREEMPHASIS,
    "subsampling_factor": FRAMES_PER_TOKEN,
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
    "attention_bias": False,
    "scale_input": False,
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
}
SUPPLIED_BY_VLLM = ("attention_bias", "scale_input", "max_position_embeddings")  # it fails if a config has them too


class SoundConfig(PreTrainedConfig):
    """The keys are the published ones, and the defaults are Nano Omni's."""

    model_type = "parakeet"

    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 8
    intermediate_size: int = 4096
    conv_kernel_size: int = 9
    convolution_bias: bool = False
    subsampling_conv_channels: int = 256
    subsampling_conv_kernel_size: int = 3
    subsampling_conv_stride: int = 2
    subsampling_factor: int = FRAMES_PER_TOKEN
    num_mel_bins: int = MEL_BINS
    sampling_rate: int = SAMPLING_RATE
    projection_hidden_size: int = 4096
    projection_bias: bool = False

    def __post_init__(self, **kwargs: Any) -> None:
        super().__post_init__(**kwargs)  # type: ignore[no-untyped-call]
        check_fixed(self, FIXED_OPTIONS)
        check_multiple(self, "hidden_size", "num_attention_heads")
        for name in SUPPLIED_BY_VLLM:
            vars(self).pop(name, None)
