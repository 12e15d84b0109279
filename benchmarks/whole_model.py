"""The whole 12B model as an NVFP4 export with random weights: written to disk, loaded, and asked about a photograph.

--dtype is that of the tensors that are not packed.
"""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.common.generation import Stopwatch
from benchmarks.common.inputs import image_inputs, photograph
from benchmarks.common.measure import CPU, clock, describe, in_new_process, peak_bytes
from benchmarks.common.memory_speed import MemoryReader, bytes_of_a_step
from benchmarks.common.models import add_model_arguments, nano_config, nano_processor
from benchmarks.common.packed_checkpoint import write_packed
from nemotron_h_vl import NemotronH_Nano_VL_V2
from nemotron_h_vl.ops.native_library import has_kernels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, layers="all", dtype="bfloat16")
    parser.add_argument("--tiles", type=int, default=1, help="the most tiles, not counting the thumbnail")
    parser.add_argument("--new-tokens", type=int, default=24)
    parser.add_argument("--folder", type=Path, help="where to put a temporary folder for 10.6 GB of files")


def run(args: argparse.Namespace) -> None:
    if args.new_tokens < 2:
        raise SystemExit(f"--new-tokens is {args.new_tokens}, and timing a step needs at least 2.")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        in_new_process(write, Path(folder), args.layers)
        in_new_process(load_and_generate, Path(folder), args)


def write(folder: Path, layers: str) -> None:
    config = nano_config(nano_processor(), layers, dtype="bfloat16")
    write_packed(folder, config, "NVFP4", CPU)


def load_and_generate(folder: Path, args: argparse.Namespace) -> None:
    device = args.device
    inputs = image_inputs(nano_processor(), photograph(), max_num_tiles=args.tiles).to(device)

    start = clock(device)
    model = NemotronH_Nano_VL_V2.from_pretrained(
        folder, device_map=device, dtype=args.dtype, mamba_backend=args.mamba_backend
    )
    loading = clock(device) - start
    stopwatch = Stopwatch(device)
    output = model.generate(
        **inputs,
        min_new_tokens=args.new_tokens,
        max_new_tokens=args.new_tokens,
        streamer=stopwatch,
        output_logits=True,
        return_dict_in_generate=True,
    )
    if not torch.stack(output.logits).isfinite().all():
        raise SystemExit("The logits are not finite.")

    layers = model.config.llm_config.num_hidden_layers
    weights = model.get_memory_footprint()
    print(f"{layers} layers, NVFP4 and {args.dtype}, {args.mamba_backend}; {describe(device)}")
    print(f"input        {len(inputs.pixel_values)} tile(s), {inputs.input_ids.shape[1]} tokens")
    print(f"new tokens   {output.sequences[0, -args.new_tokens :].tolist()}")
    print(f"loading      {loading:.1f} s")  # on a CPU the files are only mapped, and the first token reads them
    print(f"first token  {stopwatch.times[0]:.1f} s")
    print(f"decoding     {1 / stopwatch.seconds_a_token(args.new_tokens):.2f} tokens/s")
    print(f"peak memory  {peak_bytes(device) / 1e9:.1f} GB, with {weights / 1e9:.1f} GB of weights")
    if device == CPU and has_kernels():
        step_bytes = bytes_of_a_step(model.language_model)
        speed = MemoryReader().bytes_a_second()
        print(f"limit        {speed / step_bytes:.2f} tokens/s: {step_bytes / 1e9:.1f} GB at {speed / 1e9:.1f} GB/s")
