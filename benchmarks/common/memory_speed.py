"""How fast torch's threads can read memory. Decoding reads every weight for every token, so this is its limit."""

from functools import partial

import torch
from torch import nn

from benchmarks.common.measure import CPU, seconds_of
from nemotron_h_vl.hybrid.experts import ExpertMixer
from nemotron_h_vl.ops.native_library import call_kernel, has_kernels, why_missing

STREAMS = (1, 2, 4, 8)  # that each thread reads side by side; CPUs differ in how many suit them
ROW_WORDS = 2**18


class MemoryReader:
    def __init__(self, size: int = 2**30) -> None:
        """`size` is in bytes, and far more than a cache holds."""
        if not has_kernels():
            raise SystemExit(f"Measuring the memory needs the CPU kernels. {why_missing()}")
        self.words = torch.ones(size // 4 // ROW_WORDS, ROW_WORDS, dtype=torch.int32)

    def bytes_a_second(self) -> float:
        """By the fastest of several ways to read."""
        results = self.words.new_empty(len(self.words))
        times = []
        for streams in STREAMS:
            read = partial(call_kernel, "read_memory", self.words, *self.words.shape, streams, results)
            times.append(seconds_of(read, CPU))
        return self.words.nbytes / min(times)


def bytes_of_a_step(module: nn.Module) -> int:
    """The weights that a language model reads for one token: all but the embeddings and the experts not chosen."""
    if isinstance(module, nn.Embedding):
        return 0
    children = list(module.children())
    if isinstance(module, ExpertMixer):
        children.remove(module.experts)
        children += module.experts[: module.config.num_experts_per_tok]
    return sum(tensor.nbytes for tensor in module.parameters(recurse=False)) + sum(map(bytes_of_a_step, children))
