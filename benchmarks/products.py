"""The limit on a CPU: a model's matrix products alone, each in the form that torch runs fastest."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from measure import median_seconds
from torch import Tensor

from nemotron_h_vl.ops.linear_cpu import float32_linear, has_matrix_unit

CPU = torch.device("cpu")
Product = Callable[[], Any]


def linear_forms(x: Tensor, weight: Tensor) -> dict[str, Callable[[], Product]]:
    """Each prepares its operands, and returns the product. Widening them to float32 is not counted."""
    forms = {
        "float32, BLAS": lambda: partial(F.linear, x.float(), weight.float()),
        "float32, oneDNN": lambda: partial(float32_linear, x.float(), weight.float()),
    }
    if len(x) == 1:
        forms["mv"] = lambda: partial(torch.mv, weight, x[0])
    if len(x) == 1 or has_matrix_unit(x.dtype):  # or these would take minutes to lose
        forms |= {"linear": lambda: partial(F.linear, x, weight), "W x": lambda: partial(torch.mm, weight, x.T)}
    return forms


def attention_forms(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> dict[str, Callable[[], Product]]:
    def bare(dtype: torch.dtype) -> Product:
        q, k, v = query.to(dtype).view(*key.shape[:2], -1, key.shape[3]), key.to(dtype), value.to(dtype)
        return lambda: q @ k.mT @ v

    fused = partial(F.scaled_dot_product_attention, query, key, value, is_causal=is_causal, enable_gqa=True)
    forms = {"fused": lambda: fused, "float32": partial(bare, torch.float32)}
    return forms | ({"16 bits": partial(bare, query.dtype)} if has_matrix_unit(query.dtype) else {})


def products_of(model: torch.nn.Module, run: Callable[[], Any], attention: list[tuple[Any, ...]]) -> Product:
    """Those of the linear layers that `run` calls, and of these arguments for `attention_forms`."""
    calls = [(("attention", *each[0].shape), attention_forms(*each)) for each in attention]

    def note(layer: torch.nn.Linear, args: tuple[Tensor]) -> None:
        x = args[0].flatten(0, -2).clone()
        calls.append(((len(x), *layer.weight.shape), linear_forms(x, layer.weight)))

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(note))
        run()
    fastest: dict[Any, str] = {}
    for shape, forms in calls:
        if shape not in fastest:
            times = median_seconds([prepare() for prepare in forms.values()], CPU, 3)
            fastest[shape] = min(zip(times, forms, strict=True))[1]
    products = [forms[fastest[shape]]() for shape, forms in calls]

    def run_all() -> None:
        for product in products:
            product()

    return run_all
