"""llama.cpp with its default settings and torch's number of threads, through the C interface in llama-cpp-python."""

import ctypes
import functools
import importlib
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import torch
from torch import Tensor

from benchmarks.common.generation import SETTLING_STEPS
from benchmarks.common.measure import CPU, seconds_of

INSTALL = "pip install --force-reinstall --no-cache-dir --no-binary llama-cpp-python llama-cpp-python"
# What llama.cpp's build must use on a CPU of each of torch's capabilities. All others are Arm's.
NEEDED_FEATURES = {"AVX2": "AVX2", "AVX512": "AVX512"}
Result = TypeVar("Result")


def check_features(system_info: str, capability: str) -> list[str]:
    """The instruction sets that a build uses. One that leaves the CPU's vectors idle would be no fair peer."""
    features = re.findall(r"(\w+) = 1", system_info)
    needed = NEEDED_FEATURES.get(capability, "NEON")
    if needed not in features:
        raise SystemExit(
            f"This llama.cpp was built without {needed}, so it is far slower than it should be. It has: "
            f"{', '.join(features) or 'nothing'}. Build it on this machine, with `{INSTALL}`."
        )
    return features


@functools.cache
def native_llama() -> ModuleType:
    try:
        llama = importlib.import_module("llama_cpp")
    except ModuleNotFoundError as error:
        raise SystemExit(f"This benchmark needs llama.cpp. Run `make bench`, or `{INSTALL}`.") from error
    importlib.import_module("llama_cpp._logger").set_verbose(False)
    llama.llama_backend_init()
    check_features(llama.llama_print_system_info().decode(), torch.backends.cpu.get_cpu_capability())
    return llama


def quantize(source: Path, target: Path, form: str) -> None:
    """`form` is a name that `llama-quantize` takes, such as Q4_K_M."""
    llama = native_llama()
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{form}")
    options.nthread = torch.get_num_threads()
    if llama.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source} to {form}.")


class LlamaPeer:
    """Like `llama-bench`, it is given each token, and does no sampling."""

    def __init__(self, path: Path) -> None:
        self.llama = native_llama()
        self.model = self.llama.llama_model_load_from_file(bytes(path), self.llama.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        options = self.llama.llama_context_default_params()
        options.n_threads = torch.get_num_threads()
        options.n_threads_batch = torch.get_num_threads()
        self.context = self.llama.llama_init_from_model(self.model, options)

    def prefill(self, ids: list[int]) -> Tensor:
        """Start anew, and return the last position's logits."""
        self.llama.llama_memory_clear(self.llama.llama_get_memory(self.context), False)
        self.feed(ids)
        size = self.llama.llama_vocab_n_tokens(self.llama.llama_model_get_vocab(self.model))
        return torch.tensor(self.llama.llama_get_logits_ith(self.context, -1)[:size])

    def feed(self, ids: list[int]) -> None:
        tokens = (self.llama.llama_token * len(ids))(*ids)
        if self.llama.llama_decode(self.context, self.llama.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama.cpp could not take {len(ids)} more tokens.")
        self.llama.llama_synchronize(self.context)

    def time_prefill(self, ids: list[int]) -> float:
        return seconds_of(functools.partial(self.prefill, ids), CPU)

    def time_step(self, ids: list[int]) -> float:
        """The mean seconds for each of these tokens, after a short prompt."""
        self.prefill(ids[:2])
        self._feed_singly(ids[:SETTLING_STEPS])
        return seconds_of(functools.partial(self._feed_singly, ids), CPU) / len(ids)

    def _feed_singly(self, ids: list[int]) -> None:
        for token in ids:
            self.feed([token])


class LlamaProcess(ProcessPoolExecutor):
    """Runs peers apart from torch's products. llama.cpp sets up a thread's AMX registers once, and those reset them."""

    def __init__(self) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))

    def call(self, path: Path, method: Callable[[LlamaPeer, list[int]], Result], ids: list[int]) -> Result:
        """The file stays loaded until the process ends."""
        try:
            return self.submit(_call_peer, path, method, ids).result()
        except BrokenProcessPool as error:
            raise SystemExit(
                f"llama.cpp crashed on {path.name}. On a CPU with AMX, GCC 12 drops its setup of the registers. Build "
                f"it with `CXXFLAGS='-fno-tree-dse -fno-dse' {INSTALL}`."
            ) from error


_loaded_peer = functools.cache(LlamaPeer)


def _call_peer(path: Path, method: Callable[[LlamaPeer, list[int]], Result], ids: list[int]) -> Result:
    return method(_loaded_peer(path), ids)
