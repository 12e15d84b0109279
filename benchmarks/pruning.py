"""The language model's prefill of a video, pruned and not.

This is the time of `generate` to its first token, less the vision encoder and the projector. Choosing the tokens is
included.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from benchmarks.common.inputs import photograph, video_inputs
from benchmarks.common.measure import median_seconds
from benchmarks.common.models import SMALL_VISION_ENCODER, add_model_arguments, nano_from_arguments
from nemotron_h_vl import NemotronH_Nano_VL_V2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--rate", type=float, default=0.75)


@torch.no_grad()
def run(args: argparse.Namespace) -> None:
    # The vision encoder's time is left out, so it need not be the published size.
    model, processor = nano_from_arguments(args, vision_config=SMALL_VISION_ENCODER)
    inputs = video_inputs(processor, photograph(), args.frames).to(args.device)
    embed_in_advance(model, inputs.pixel_values_videos)
    positions = {}

    def prefill(rate: float) -> None:
        generate = partial(model.generate, **inputs, video_pruning_rate=rate, max_new_tokens=1)
        positions[rate] = count_positions(model, generate)

    repeats = 5 if args.device.type == "cuda" else 2
    whole, pruned = median_seconds([partial(prefill, 0), partial(prefill, args.rate)], args.device, repeats)
    for rate, seconds in ((0, whole), (args.rate, pruned)):
        print(f"rate {rate:<5} {positions[rate]} positions, {seconds:.3f} s")
    ratio = positions[0] / positions[args.rate]
    speed_up = whole / pruned
    print(f"speed-up   {speed_up:.2f}, which is {speed_up / ratio:.0%} of the ratio of positions, {ratio:.2f}")


def embed_in_advance(model: NemotronH_Nano_VL_V2, frames: Tensor) -> None:
    """From now on the model looks these frames' embeddings up, a group at a time."""
    embeddings = [model.extract_feature(group) for group in frames.split(model.tiles_per_call)]
    in_turn = cycle(embeddings)
    model.extract_feature = lambda _: next(in_turn)


def count_positions(model: NemotronH_Nano_VL_V2, generate: Callable[[], object]) -> int:
    """How many reach the first layer."""
    lengths = []
    first_layer = model.language_model.backbone.layers[0]
    with first_layer.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
        generate()
    return sum(lengths)
