"""A real photograph, as 13 tiles, through `generate` at the published widths with random weights.

python benchmarks/photograph.py [--layers 'M-M*-' | --layers all] [--device cpu] [--mamba-backend auto] [--batch 1]
"""

import argparse
import statistics
from typing import Any

import torch
from measure import clock, describe, peak_bytes
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image
from transformers import AutoTokenizer
from transformers.generation.streamers import BaseStreamer

import nemotron_h_vl
from nemotron_h_vl.demo import CHECKPOINT


class Stopwatch(BaseStreamer):
    """Notes the time of every token."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(clock(self.device))

    def end(self) -> None:
        del self.times[0]  # the prompt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", default="M-M*-", help="a layer pattern, or 'all' for the 12B model's 62")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), help="default: bfloat16 on a GPU, else float32")
    parser.add_argument("--mamba-backend", default="auto")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=32)
    args = parser.parse_args()
    device, on_gpu = args.device, args.device.type == "cuda"
    dtype = args.dtype or ("bfloat16" if on_gpu else "float32")

    nemotron_h_vl.register()
    # The demo's tokenizer stands in for the published one; the model keeps the published vocabulary size.
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    processor = nemotron_h_vl.NemotronNanoVLV2Processor(nemotron_h_vl.NemotronNanoVLV2ImageProcessor(), tokenizer)
    config = nemotron_h_vl.NemotronH_Nano_VL_V2_Config(img_context_token_id=processor.image_token_id)
    config.mamba_backend = args.mamba_backend
    if args.layers != "all":
        config.llm_config.hybrid_override_pattern = args.layers
    torch.manual_seed(0)
    with device:
        model = nemotron_h_vl.NemotronH_Nano_VL_V2._from_config(config, dtype=dtype).eval()

    photograph = ImageOps.fit(Image.fromarray(load_sample_image("china.jpg")), (568, 426))
    content = [{"type": "image", "image": photograph}, {"type": "text", "text": "What is in the picture?"}]
    chats = [[{"role": "user", "content": content}]] * args.batch
    start = clock(device)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chats, **options).to(device)
    processing = clock(device) - start

    # On a GPU the first run compiles and tunes kernels, and is left out.
    first_tokens, steps = [], []
    for _ in range(6 if on_gpu else 1):
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        stopwatch, start = Stopwatch(device), clock(device)
        lengths = {"min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens}
        tokens = model.generate(**inputs, **lengths, streamer=stopwatch)
        first_tokens.append(stopwatch.times[0] - start)
        steps.append((stopwatch.times[-1] - stopwatch.times[0]) / (args.new_tokens - 1))

    print(f"{config.llm_config.num_hidden_layers} layers, {dtype}, {args.mamba_backend}; {describe(device)}")
    print(f"input        {len(inputs.pixel_values)} tiles, {' x '.join(map(str, inputs.input_ids.shape))} tokens")
    print(f"new tokens   {tokens[0, -args.new_tokens :][:8].tolist()} ...")
    print(f"processor    {processing:.3f} s")
    print(f"first token  {statistics.median(first_tokens[-5:]):.3f} s (first run: {first_tokens[0]:.1f} s)")
    print(f"decoding     {args.batch / statistics.median(steps[-5:]):.1f} tokens/s")
    print(
        f"peak memory  {peak_bytes(device) / 1e9:.1f} GB, with {model.get_memory_footprint() / 1e9:.1f} GB of weights"
    )


if __name__ == "__main__":
    main()
