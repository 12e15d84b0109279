"""A real photograph, as 13 tiles, through `generate` at the published widths with random weights."""

import argparse
import statistics

from benchmarks.common.generation import Stopwatch
from benchmarks.common.inputs import image_inputs, photograph
from benchmarks.common.measure import clock, peak_bytes, reset_peak
from benchmarks.common.models import add_model_arguments, nano_from_arguments

GPU_REPEATS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=32)


def run(args: argparse.Namespace) -> None:
    if args.new_tokens < 2:
        raise SystemExit(f"--new-tokens is {args.new_tokens}, and timing a step needs at least 2.")
    device = args.device
    model, processor = nano_from_arguments(args)
    image = photograph()
    start = clock(device)
    inputs = image_inputs(processor, image, args.batch).to(device)
    processing = clock(device) - start

    # On a GPU the first run compiles kernels, and is left out of the medians.
    runs = 1 + GPU_REPEATS if device.type == "cuda" else 1
    first_tokens = []
    steps = []
    for _ in range(runs):
        reset_peak(device)
        stopwatch = Stopwatch(device)
        tokens = model.generate(
            **inputs, min_new_tokens=args.new_tokens, max_new_tokens=args.new_tokens, streamer=stopwatch
        )
        first_tokens.append(stopwatch.times[0])
        steps.append(stopwatch.seconds_a_token(args.new_tokens))

    batch, length = inputs.input_ids.shape
    first_token = statistics.median(first_tokens[-GPU_REPEATS:])
    step = statistics.median(steps[-GPU_REPEATS:])
    weights = model.get_memory_footprint()
    print(f"input        {len(inputs.pixel_values)} tiles, {batch} x {length} tokens")
    print(f"new tokens   {tokens[0, length : length + 8].tolist()} ...")
    print(f"processor    {processing:.3f} s")
    print(f"first token  {first_token:.3f} s (first run: {first_tokens[0]:.1f} s)")
    print(f"decoding     {batch / step:.1f} tokens/s")
    print(f"peak memory  {peak_bytes(device) / 1e9:.1f} GB, with {weights / 1e9:.1f} GB of weights")
