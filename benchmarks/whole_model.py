"""The whole 12B model as an NVFP4 export with random weights: written to disk, loaded, and asked about a photograph.

python benchmarks/whole_model.py [--layers all | --layers 'M-M*-'] [--device cpu] [--tiles 1] [--folder FOLDER]
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from full_width import AS_INPUTS, Stopwatch, make_parser, photograph
from measure import clock, describe, in_new_process, peak_bytes
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer

import nemotron_h_vl
from nemotron_h_vl.demo import CHECKPOINT

SHARD_BYTES = 10**9
CODE_RMS, SCALE_RMS = 2.93, 280  # of uniformly drawn 4-bit codes, and of block scales uniform in [64, 448]


def make_processor() -> Any:
    """The demo's tokenizer stands in for the published one."""
    nemotron_h_vl.register()
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    return nemotron_h_vl.NemotronNanoVLV2Processor(nemotron_h_vl.NemotronNanoVLV2ImageProcessor(), tokenizer)


def draw_tensors(config: Any) -> Iterator[tuple[str, Tensor]]:
    """Every matrix keeps its input's size, and every vector but a bias is one, so that activations stay finite."""
    with torch.device("meta"):
        shapes = {name: empty.shape for name, empty in nemotron_h_vl.NemotronH_Nano_VL_V2(config).state_dict().items()}
    for name, shape in shapes.items():
        if name.endswith("_proj.weight"):
            rows, columns = shape
            yield name, torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
            yield f"{name}_scale", torch.empty(rows, columns // 16).uniform_(64, 448).to(torch.float8_e4m3fn)
            yield f"{name}_scale_2", torch.tensor(1 / (CODE_RMS * SCALE_RMS * columns**0.5))
            yield name.replace(".weight", ".input_scale"), torch.tensor(1.0)
        elif len(shape) == 1:
            yield name, torch.full(shape, not name.endswith("bias"), dtype=torch.bfloat16)
        else:
            yield name, torch.empty(shape, dtype=torch.bfloat16).normal_(std=shape[-1] ** -0.5)


def write(folder: Path, layers: str) -> None:
    processor = make_processor()
    tokens = {"img_context_token_id": processor.image_token_id, "video_context_token_id": processor.video_token_id}
    config = nemotron_h_vl.NemotronH_Nano_VL_V2_Config(**tokens, dtype="bfloat16")
    if layers != "all":
        config.llm_config.hybrid_override_pattern = layers
    config.save_pretrained(folder)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))

    places: dict[str, str] = {}
    shard: dict[str, Tensor] = {}

    def flush() -> None:
        file = f"model-{len(set(places.values())) + 1:05}.safetensors"
        save_file(shard, folder / file)
        places.update(dict.fromkeys(shard, file))
        shard.clear()

    torch.manual_seed(0)
    for name, tensor in draw_tensors(config):
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        shard[name] = tensor
    flush()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def run(folder: Path, args: argparse.Namespace) -> None:
    device = args.device
    content = [{"type": "image", "image": photograph()}, {"type": "text", "text": "What is in the picture?"}]
    messages = [{"role": "user", "content": content}]
    inputs = make_processor().apply_chat_template(messages, **AS_INPUTS, max_num_tiles=args.tiles).to(device)

    start = clock(device)
    model = nemotron_h_vl.NemotronH_Nano_VL_V2.from_pretrained(
        folder, device_map=device, dtype=args.dtype, mamba_backend=args.mamba_backend
    )
    loading = clock(device) - start
    stopwatch, lengths = Stopwatch(device), {"min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens}
    output = model.generate(**inputs, **lengths, streamer=stopwatch, output_logits=True, return_dict_in_generate=True)
    if not torch.stack(output.logits).isfinite().all():
        raise SystemExit("The logits are not finite.")

    layers, weights = model.config.llm_config.num_hidden_layers, model.get_memory_footprint()
    print(f"{layers} layers, NVFP4 and {args.dtype}, {args.mamba_backend}; {describe(device)}")
    print(f"input        {len(inputs.pixel_values)} tile(s), {inputs.input_ids.shape[1]} tokens")
    print(f"new tokens   {output.sequences[0, -args.new_tokens :].tolist()}")
    print(f"loading      {loading:.1f} s")  # on a CPU the files are only mapped, and the first token reads them
    print(f"first token  {stopwatch.times[0]:.1f} s")
    print(f"decoding     {(args.new_tokens - 1) / (stopwatch.times[-1] - stopwatch.times[0]):.2f} tokens/s")
    print(f"peak memory  {peak_bytes(device) / 1e9:.1f} GB, with {weights / 1e9:.1f} GB of weights")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--tiles", type=int, default=1, help="the most tiles, not counting the thumbnail")
    parser.add_argument("--new-tokens", type=int, default=8)
    parser.add_argument("--folder", type=Path, help="where to put a temporary folder for 10.6 GB of files")
    parser.set_defaults(layers="all", dtype="bfloat16")
    next(option for option in parser._actions if option.dest == "dtype").help = "of what is not packed; bfloat16"
    args = parser.parse_args()
    if args.new_tokens < 2:
        parser.error(f"--new-tokens is {args.new_tokens}, and timing a step needs at least 2.")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        in_new_process(write, Path(folder), args.layers)
        in_new_process(run, Path(folder), args)


if __name__ == "__main__":
    main()
