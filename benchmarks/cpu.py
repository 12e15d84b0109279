"""The slice `M-M*-` and the tower in bfloat16 on a CPU, beside transformers, llama.cpp and the bare matrix products.

python benchmarks/cpu.py [--write]
"""

import argparse
import statistics
from functools import partial
from typing import Any

import torch
from decoding import random_ids, time_copying, time_generate
from llama_cpp import llama_bench
from measure import clock, describe, median_seconds
from peers import language_peer, tower_peer
from products import CPU, products_of
from report import publish
from transformers import CompileConfig

from nemotron_h_vl import NemotronH_Nano_VL_V2_Config
from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM
from nemotron_h_vl.ops.linear_cpu import has_matrix_unit
from nemotron_h_vl.radio.modeling_radio import RADIOModel

PROMPT, STEPS, REPEATS = 512, 16, 5
NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
NARROW |= {"head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2}
Row = dict[str, str]


def language_model(dtype: torch.dtype, **sizes: Any) -> Any:
    return NemotronHForCausalLM._from_config(NemotronHConfig(vocab_size=8192, **sizes), dtype=dtype).eval()


def attention_inputs(heads: int, key_heads: int, size: int, queries: int, keys: int) -> list[torch.Tensor]:
    shapes = [(heads, queries), (key_heads, keys), (key_heads, keys)]
    return [torch.randn(1, *shape, size, dtype=torch.bfloat16) for shape in shapes]


def time_peer(function: Any) -> float:
    """Once, where bfloat16 is emulated and a run takes minutes."""
    if has_matrix_unit(torch.bfloat16):
        return median_seconds([function], CPU, REPEATS)[0]
    start = clock(CPU)
    function()
    return clock(CPU) - start


def rates(name: str, count: int, ours: float, peer: float, llama: float | None, limit: float) -> Row:
    times = {"This model": ours, "transformers": peer, "llama.cpp": llama, "Limit": limit}
    cells = {column: f"{count / seconds:.3g}" for column, seconds in times.items() if seconds}
    return {"": name, **cells, "Share of it": f"{limit / ours:.0%}"}


def slice_rows() -> tuple[list[Row], str | None]:
    model, ids = language_model(torch.bfloat16, hybrid_override_pattern="M-M*-"), random_ids(1, PROMPT, CPU)
    peer, config = language_peer(model), model.config
    heads = (config.num_attention_heads, config.num_key_value_heads, config.head_dim)
    build, llama_prefill, llama_step = llama_bench(model, PROMPT, STEPS) or (None, None, None)

    prefill = partial(model.generate, ids, max_new_tokens=1)
    products = products_of(model, prefill, [(*attention_inputs(*heads, PROMPT, PROMPT), True)])
    ours, limit = median_seconds([prefill, products], CPU, REPEATS)
    theirs = time_peer(partial(peer.generate, ids, max_new_tokens=1))
    rows = [rates(f"Prefill of {PROMPT}, tokens/s", PROMPT, ours, theirs, llama_prefill, limit)]

    # From a short prompt, as in llama-bench.
    products = products_of(model, partial(model, ids[:, :1]), [(*attention_inputs(*heads, 1, STEPS), False)])
    rounds = [
        [
            *(time_generate(each, STEPS, input_ids=ids[:, :2]).step for each in (model, peer)),
            *median_seconds([products], CPU, STEPS),
        ]
        for _ in range(REPEATS)
    ]
    ours, theirs, limit = map(statistics.median, zip(*rounds, strict=True))
    rows.append(rates("Decoding, tokens/s", 1, ours, theirs, llama_step, limit))

    plain, lookup = time_copying(model, 100), time_copying(model, 100, prompt_lookup_num_tokens=10)
    rows.append(
        {
            "": "Copying, with lookup of 10, tokens/s",
            "This model": f"{1 / lookup:.3g} ({plain / lookup:.1f} times plain)",
        }
    )
    return rows, build


def tower_row() -> Row:
    config, tile = NemotronH_Nano_VL_V2_Config().vision_config, torch.randn(1, 3, 512, 512, dtype=torch.bfloat16)
    tower = RADIOModel._from_config(config, dtype=torch.bfloat16).eval()
    theirs = time_peer(partial(tower_peer(tower), tile))
    (width, depth, heads, _), tokens = config.sizes, 1024 + config.num_prefix_tokens
    attention = [(*attention_inputs(heads, heads, width // heads, tokens, tokens), False)] * depth
    ours, limit = median_seconds(
        [partial(tower, tile), products_of(tower, partial(tower, tile), attention)], CPU, REPEATS
    )
    return rates("The tower, tiles a minute", 60, ours, theirs, None, limit)


def overhead_rows() -> list[Row]:
    """Layers so narrow that a step is all Python and dispatch."""
    model, ids = language_model(torch.float32, **NARROW), random_ids(1, 32, CPU)
    compiled = {"cache_implementation": "static", "compile_config": CompileConfig(fullgraph=True)}
    runs = [(model, {}), (model, compiled), (language_peer(model), {})]
    rounds = [
        [time_generate(each, 64, input_ids=ids, **options).step for each, options in runs] for _ in range(1 + REPEATS)
    ]
    *ours, theirs = map(statistics.median, zip(*rounds[1:], strict=True))
    return [
        {
            "": name,
            "This model": f"{own * 1e3:.1f} ({own / theirs:.2f} of theirs)",
            "transformers": f"{theirs * 1e3:.1f}",
        }
        for name, own in zip(("62 narrow layers, ms a token", "The same, compiled"), ours, strict=True)
    ]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the table in docs/speed.md")
    write = parser.parse_args().write
    torch.manual_seed(0)
    rows, build = slice_rows()
    rows += [tower_row(), *overhead_rows()]
    name = "cpu with a bfloat16 unit" if has_matrix_unit(torch.bfloat16) else "cpu without a bfloat16 unit"
    caption = f"{describe(CPU)}{f', llama.cpp {build}' if build else ''}."
    publish(name, caption, list(rows[0]), [[row.get(column, "") for column in rows[0]] for row in rows], write)


if __name__ == "__main__":
    main()
