"""Compile the FP8 and NVFP4 kernels for several GPUs, and count the instructions of their loops. It needs no GPU.

A GPU can issue only so many instructions in the time that a weight takes to arrive from memory. A kernel that needs
more cannot keep up with the memory.
"""

import argparse
import re
import subprocess
import tempfile
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.common.report import markdown_table, write_to_docs

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

CAPABILITIES = (80, 89, 90, 120)
DTYPES = {"bfloat16": "bf16", "float16": "fp16"}
WARP = 32
LABEL = re.compile(r"(\.L_x_\d+):")
INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(.*);")
BRANCH = re.compile(r"\bBRA\b.*(\.L_x_\d+)")


class Cost(NamedTuple):
    instructions: float  # for a weight
    spilled_bytes: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--write", action="store_true", help="put the table in docs/benchmarks.md")


def run(args: argparse.Namespace) -> None:
    import triton

    from nemotron_h_vl.ops.packed_triton import LEAST_TOKENS, MOST_TOKENS

    rows = []
    for algorithm, dtype, tokens in product(("NVFP4", "FP8"), DTYPES, (LEAST_TOKENS, MOST_TOKENS)):
        row = [f"{algorithm}, {dtype}, up to {tokens} tokens"]
        for capability in CAPABILITIES:
            cost = cost_of(compile_kernel(algorithm, dtype, tokens, capability), algorithm)
            row.append(f"{cost.instructions:.2f}{', with spills' if cost.spilled_bytes else ''}")
        rows.append(row)
    header = ["Instructions a weight", *(f"sm_{capability}" for capability in CAPABILITIES)]
    text = f"Triton {triton.__version__}.\n\n{markdown_table(header, rows)}"
    print(text)
    if args.write:
        write_to_docs("packed instructions", text)


def compile_kernel(algorithm: str, dtype: str, tokens: int, capability: int) -> "CompiledKernel":
    """As a launch on the 12B model's matrices does: their addresses and sizes are multiples of 16."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from nemotron_h_vl.ops.packed_triton import TILING, multiply_kernel

    is_nvfp4 = algorithm == "NVFP4"
    constants = {"TOKENS": tokens, "ROWS": TILING.rows, "COLUMNS": TILING.columns(is_nvfp4), "IS_RAGGED": False}
    types = {"x": f"*{DTYPES[dtype]}", "weight": "*i32", "block_scales": "*u8", "parts": "*fp32"}
    if not is_nvfp4:
        types["weight"] = "*u8"
        constants["block_scales"] = None
    signature = {}
    attributes = {}
    for position, name in enumerate(multiply_kernel.arg_names):
        signature[name] = "constexpr" if name in constants else types.get(name, "i32")
        if name not in constants and name not in multiply_kernel.do_not_specialize:
            attributes[position,] = [["tt.divisibility", 16]]
    source = ASTSource(multiply_kernel, signature, constants, attributes)
    options = {"num_warps": TILING.warps, "num_stages": TILING.stages}
    return triton.compile(source, GPUTarget("cuda", capability, WARP), options)


def cost_of(kernel: "CompiledKernel", algorithm: str) -> Cost:
    from triton import knobs

    from nemotron_h_vl.ops.packed_triton import TILING

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        assembly = _output_of(knobs.nvidia.nvdisasm.path, "-c", file.name)
        resources = _output_of(knobs.nvidia.cuobjdump.path, "-res-usage", file.name)
    weights_a_thread = TILING.rows * TILING.columns(algorithm == "NVFP4") / (TILING.warps * WARP)
    return Cost(longest_loop(assembly) / weights_a_thread, int(re.search(r"STACK:(\d+)", resources)[1]))


def _output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def longest_loop(assembly: str) -> int:
    """The most instructions from a label to a branch back to it."""
    count = 0
    labels = {}
    lengths = []
    for line in assembly.splitlines():
        label = LABEL.match(line)
        if label:
            labels[label[1]] = count
        if INSTRUCTION.match(line):
            count += 1
            branch = BRANCH.search(line)
            if branch and branch[1] in labels:
                lengths.append(count - labels[branch[1]])
    return max(lengths)
