"""A model's matrix products alone on a CPU, each in the form that torch runs fastest.

Their time is the least that a model built on torch's products can take on a long input.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.common.measure import CPU, median_seconds
from nemotron_h_vl.ops.linear_cpu import float32_linear, has_matrix_unit

Product = Callable[[], object]
Forms = dict[str, Callable[[], Product]]  # each prepares its operands, which is not timed, and returns the product


class Call(NamedTuple):
    shape: tuple[object, ...]  # calls of one shape share their fastest form
    forms: Forms


def linear_call(x: Tensor, weight: Tensor) -> Call:
    forms: Forms = {
        "float32, BLAS": lambda: partial(F.linear, x.float(), weight.float()),
        "float32, oneDNN": lambda: partial(float32_linear, x.float(), weight.float()),
    }
    if len(x) == 1 or has_matrix_unit(x.dtype):  # or these would take minutes to lose
        forms["linear"] = lambda: partial(F.linear, x, weight)
        forms["W x"] = lambda: partial(torch.mm, weight, x.T)
    return Call((len(x), *weight.shape), forms)


def attention_call(heads: int, key_heads: int, head_dim: int, queries: int, keys: int, is_causal: bool) -> Call:
    query = torch.randn(1, heads, queries, head_dim, dtype=torch.bfloat16)
    key = torch.randn(1, key_heads, keys, head_dim, dtype=torch.bfloat16)
    value = torch.randn_like(key)

    def without_softmax(dtype: torch.dtype) -> Product:
        q = query.to(dtype).view(1, key_heads, -1, head_dim)
        k = key.to(dtype)
        v = value.to(dtype)
        return lambda: q @ k.mT @ v

    fused = partial(F.scaled_dot_product_attention, query, key, value, is_causal=is_causal, enable_gqa=True)
    forms: Forms = {"fused": lambda: fused, "float32": partial(without_softmax, torch.float32)}
    if has_matrix_unit(query.dtype):
        forms["16 bits"] = partial(without_softmax, query.dtype)
    return Call(("attention", *query.shape), forms)


def products_of(model: nn.Module, run: Callable[[], object], attention: Sequence[Call]) -> Product:
    """A function that computes the products of the linear layers that `run` calls, and these of attention."""
    fastest: dict[tuple[object, ...], str] = {}
    products = []
    for shape, forms in [*attention, *_linear_calls(model, run)]:
        if shape not in fastest:
            fastest[shape] = _fastest_form(forms)
        prepare = forms[fastest[shape]]
        products.append(prepare())

    def run_all() -> None:
        for product in products:
            product()

    return run_all


def _linear_calls(model: nn.Module, run: Callable[[], object]) -> list[Call]:
    calls = []

    def note(layer: nn.Linear, args: tuple[Tensor]) -> None:
        x = args[0].flatten(0, -2).clone()
        calls.append(linear_call(x, layer.weight))

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        run()
    return calls


def _fastest_form(forms: Forms) -> str:
    times = median_seconds([prepare() for prepare in forms.values()], CPU, repeats=3)
    return list(forms)[times.index(min(times))]
