"""The whole 12B model in bfloat16 on one GPU, beside transformers' own models and the roofline.

python benchmarks/gpu.py [--write]
"""

import argparse
import statistics
from functools import partial
from typing import Any

import torch
from decoding import Timing, random_ids, time_copying, time_generate
from full_width import AS_INPUTS, build, photograph
from measure import describe, median_seconds, peak_bytes
from peers import language_peer, tower_peer
from report import publish

GPU, CONTEXT, LONG_PROMPT, REPEATS = torch.device("cuda"), 3400, 131_000, 5
STATIC = {"cache_implementation": "static"}


class Roofline:
    """Lower bounds on time, from this GPU's measured rates."""

    def __init__(self, model: Any) -> None:
        source, target = torch.randn(2, 2**30, device=GPU)
        a, b = torch.randn(2, 8192, 8192, device=GPU, dtype=torch.bfloat16)
        copy, product = median_seconds(
            [lambda: [target.copy_(source) for _ in range(4)], lambda: [a @ b for _ in range(4)]], GPU, 9
        )
        self.bandwidth, self.flops = 4 * 2 * source.nbytes / copy, 4 * 2 * 8192**3 / product
        self.model, self.sizes = model, model.config.llm_config
        sizes, count = self.sizes, self.sizes.hybrid_override_pattern.count
        self.state_bytes = count("M") * sizes.mamba_num_heads * sizes.mamba_head_dim * sizes.ssm_state_size * 4
        self.key_value_bytes = count("*") * 2 * sizes.num_key_value_heads * sizes.head_dim * 2

    def step(self, batch: int) -> float:
        """Read the weights, keys and values, and read and write the states."""
        weights = 2 * matrix_size(self.model.language_model)
        return (weights + batch * (2 * self.state_bytes + CONTEXT * self.key_value_bytes)) / self.bandwidth

    def tower(self, tiles: int) -> float:
        config = self.model.config.vision_config
        tokens = config.num_prefix_tokens + (self.model.config.force_image_size // config.patch_size) ** 2
        attention = config.sizes.num_hidden_layers * 4 * tokens**2 * config.sizes.hidden_size
        return tiles * (2 * tokens * matrix_size(self.model.vision_model) + attention) / self.flops

    def prefill(self, tokens: int) -> float:
        sizes, count = self.sizes, self.sizes.hybrid_override_pattern.count
        attention = count("*") * tokens * sizes.num_attention_heads * sizes.head_dim
        inner, chunk, state = sizes.mamba_num_heads * sizes.mamba_head_dim, sizes.chunk_size, sizes.ssm_state_size
        scan = count("M") * (sizes.n_groups * chunk * state + inner * (chunk + 2 * state))
        return 2 * tokens * (matrix_size(self.model.language_model.backbone) + attention + scan) / self.flops

    def first_token(self, tiles: int, tokens: int) -> float:
        projector = 2 * tiles * self.model.num_image_token * matrix_size(self.model.mlp1) / self.flops
        return self.tower(tiles) + projector + self.prefill(tokens)

    def memory(self, tokens: int) -> float:
        return self.model.get_memory_footprint() + self.state_bytes + tokens * self.key_value_bytes


def matrix_size(module: torch.nn.Module) -> int:
    return sum(each.weight.numel() for each in module.modules() if isinstance(each, torch.nn.Linear))


def median_timing(model: Any, repeats: int, steps: int, **inputs: Any) -> Timing:
    """The first run compiles and tunes kernels, and is left out."""
    timings = [time_generate(model, steps, **inputs) for _ in range(1 + repeats)]
    return Timing(*map(statistics.median, zip(*timings[1:], strict=True)))


def prefill_rows(model: Any, processor: Any, peer: Any, roofline: Roofline) -> list[list[str]]:
    content = [{"type": "image", "image": photograph()}, {"type": "text", "text": "What is in the picture?"}]
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **AS_INPUTS).to(GPU)
    pixels, ids, radio = inputs.pixel_values.bfloat16(), random_ids(1, CONTEXT, GPU), tower_peer(model.vision_model)
    first = median_timing(model, 2 * REPEATS, 1, **inputs).first_token
    towers = median_seconds([partial(each, pixels) for each in (model.vision_model, radio)], GPU, 2 * REPEATS)
    prompts = [median_timing(each, REPEATS, 1, input_ids=ids).first_token for each in (model, peer)]
    tiles, tokens = len(pixels), inputs.input_ids.shape[1]
    rows = {
        f"First token, {tiles} tiles": (first, None, roofline.first_token(tiles, tokens)),
        f"The tower, {tiles} tiles": (*towers, roofline.tower(tiles)),
        f"First token, {CONTEXT:,} tokens of text": (*prompts, roofline.prefill(CONTEXT)),
    }
    return [[name, *(f"{time * 1e3:.0f} ms" if time else "" for time in times)] for name, times in rows.items()]


def decoding_rows(model: Any, peer: Any, roofline: Roofline, batch: int) -> list[list[str]]:
    ids, repeats = random_ids(batch, CONTEXT, GPU), REPEATS if batch == 1 else 1
    static = median_timing(model, repeats, 128, input_ids=ids, **STATIC)
    dynamic = median_timing(model, 1, 32, input_ids=ids)
    # In chunks, or the peer would pass the kernels' 32-bit limit.
    theirs = median_timing(peer, 1, 32, input_ids=ids, prefill_chunk_size=None if batch == 1 else 512)
    ours, plain, other, limit = (
        f"{batch / step:,.0f} tokens/s" for step in (static.step, dynamic.step, theirs.step, roofline.step(batch))
    )
    return [
        [f"Decoding, batch {batch}, static cache", f"{ours}, after {static.start_up * 1e3:.0f} ms to start", "", limit],
        [f"Decoding, batch {batch}, default cache", plain, other, limit],
    ]


def long_prompt_row(model: Any, roofline: Roofline) -> list[str]:
    torch.cuda.reset_peak_memory_stats()
    timing = time_generate(model, 32, input_ids=random_ids(1, LONG_PROMPT, GPU), **STATIC)
    ours = f"{peak_bytes(GPU) / 1e9:.1f} GB, {timing.first_token:.1f} s, then {1 / timing.step:.0f} tokens/s"
    return [f"A prompt of {LONG_PROMPT:,} tokens", ours, "", f"{roofline.memory(LONG_PROMPT) / 1e9:.1f} GB"]


def copying_row(model: Any) -> list[str]:
    seconds = [time_copying(model, 200, prompt_lookup_num_tokens=10) for _ in range(2)][-1]
    return ["Copying, with lookup of 10 tokens", f"{1 / seconds:.0f} tokens/s", "", ""]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the table in docs/speed.md")
    write = parser.parse_args().write
    model, processor = build(argparse.Namespace(layers="all", device=GPU, dtype=None, mamba_backend="cuda"))
    roofline, peer = Roofline(model), language_peer(model.language_model)
    rows = prefill_rows(model, processor, peer, roofline)
    for batch in (1, 32):
        rows += decoding_rows(model, peer, roofline, batch)
    rows += [copying_row(model), long_prompt_row(model, roofline)]
    rates = f"{roofline.bandwidth / 1e12:.2f} TB/s and {roofline.flops / 1e12:.0f} TFLOP/s"
    publish("gpu", f"{describe(GPU)}. Measured: {rates}.", ["", "This model", "transformers", "Limit"], rows, write)


if __name__ == "__main__":
    main()
