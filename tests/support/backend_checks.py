"""Hold the CUDA back end to the torch one. test_gpu.py calls this; without a GPU it runs as a script.

python -m support.backend_checks {interpret,compile}
"""

import contextlib
import json
import sys

import pytest
import torch
from support import checkpoints, conv_stand_in, scattered_mask, text_ids, triton_without_gpu

from nemotron_h_vl import LORA_TARGETS, NemotronH_Nano_VL_V2_Config, NemotronHCache
from nemotron_h_vl.hybrid.mamba import MambaMixer
from nemotron_h_vl.layers.cache import LayerCache
from nemotron_h_vl.layers.span import Span
from nemotron_h_vl.ops import mamba_backends, mamba_cuda, scan_configs

# causal-conv1d takes a view of the projection only if the widths are multiples of 8.
ALIGNED = {"hybrid_override_pattern": "M*", "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2}
UNALIGNED = {"hybrid_override_pattern": "M", "mamba_num_heads": 2, "mamba_head_dim": 6, "ssm_state_size": 5}
UNALIGNED |= {"n_groups": 1, "chunk_size": 12, "time_step_limit": (0.03, 0.15)}


def relative_difference(got, want):
    """The worst over two lists of tensors, each relative to its largest wanted value. NaN if any value is."""
    differences = []
    for one, other in zip(got, want, strict=True):
        differences.append((one - other).float().abs().max() / other.abs().max())
    return torch.stack(differences).max().item()


def exercise(model, backend, length, with_gradients):
    """Logits from a padded batch in pieces and steps, and gradients through two pieces."""
    model.config.mamba_backend = backend
    ids = text_ids(2, length + 6).to(model.device)
    mask = scattered_mask(2, length + 6, seed=1).to(model.device)
    mask[0] = 1
    mask[1, -2:] = 1

    def run(sizes):
        cache = NemotronHCache(model.config)
        logits = []
        for piece in ids[:, : sum(sizes)].split(sizes, dim=1):
            end = cache.get_seq_length() + piece.shape[1]
            logits.append(model(piece, mask[:, :end], cache=cache).logits)
        return torch.cat(logits, dim=1)

    with torch.no_grad():
        results = [run([length, 3, 1, 1, 1])]
    if with_gradients:
        parameters = list(model.language_model.backbone.layers[0].parameters())
        results += torch.autograd.grad(run([length, 3])[..., 50].sum(), parameters)
    return results


def worst_difference(model, length, with_gradients=True):
    """Between the back ends."""
    got = exercise(model, "cuda", length, with_gradients)
    want = exercise(model, "torch", length, with_gradients)
    return relative_difference(got, want)


def packing_errors(model, sizes):
    """Packed rows against their samples alone in torch: the worst relative difference, and the most that leaks."""
    ids = text_ids(1, sum(sizes)).to(model.device)
    embeds = model.get_input_embeddings()(ids).detach().requires_grad_()
    positions = torch.cat([torch.arange(size) for size in sizes])[None].to(model.device)
    packed = model(inputs_embeds=embeds, position_ids=positions).logits
    model.config.mamba_backend = "torch"
    alone = torch.cat([model(inputs_embeds=part).logits for part in embeds.split(sizes, dim=1)], dim=1)

    def with_gradients(logits):
        loss = logits[0, :, 50] @ torch.linspace(-1, 1, sum(sizes), device=model.device)
        inputs = [embeds, *model.language_model.backbone.layers.parameters()]
        return [logits, *torch.autograd.grad(loss, inputs, retain_graph=True)]

    difference = relative_difference(with_gradients(packed), with_gradients(alone))
    (gradient,) = torch.autograd.grad(packed.split(sizes, dim=1)[-2].sum(), embeds)
    *earlier, own, later = gradient.split(sizes, dim=1)
    leak = torch.cat([*earlier, later], dim=1).abs().max() / own.abs().max()
    return difference, leak.item()


def adapters_without_gradient(model):
    peft = pytest.importorskip("peft")
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=LORA_TARGETS, init_lora_weights=False)).train()
    ids = text_ids(1, 9).to(model.device)
    adapted(input_ids=ids, labels=ids).loss.backward()
    return [
        name
        for name, each in adapted.named_parameters()
        if "lora" in name and (each.grad is None or not each.grad.any())
    ]


def interpret_training():
    def on_kernels(sizes):
        return checkpoints.make_model(**sizes, mamba_backend="cuda")

    # The second sample begins inside a chunk and the third at its edge, and is shorter than the convolution.
    packing = [packing_errors(on_kernels(sizes), [5, 11, 2, 6, 3]) for sizes in (ALIGNED, UNALIGNED)]
    return {"packing": packing, "adapters without gradient": adapters_without_gradient(on_kernels(UNALIGNED))}


@contextlib.contextmanager
def causal_conv1d_as(module):
    """With None, the package cannot be imported."""

    def forget():
        mamba_cuda.missing_packages.cache_clear()
        mamba_backends.select_ops.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "causal_conv1d", module)
        forget()
        try:
            assert "mamba-ssm" not in mamba_cuda.missing_packages(), mamba_cuda.describe_missing()
            yield
        finally:
            forget()


def interpret():
    def difference(sizes, dtype, with_gradients=True):
        return worst_difference(checkpoints.make_model(**sizes).to(dtype), 19, with_gradients)

    triton_without_gpu.interpret()
    with causal_conv1d_as(conv_stand_in):
        triton_without_gpu.keep_one_backward_config(max)  # the largest blocks make the fewest programs to interpret
        results = interpret_training()
        results["aligned"] = difference(ALIGNED, torch.float32)
        results["unaligned"] = difference(UNALIGNED, torch.float32)
        results["bfloat16"] = difference(UNALIGNED | {"mamba_head_dim": 80, "ssm_state_size": 128}, torch.bfloat16)
    with causal_conv1d_as(None):
        results["own convolution"] = difference(UNALIGNED, torch.float32, with_gradients=False)
    return results


def run_full_size_layer(dtype, with_gradients):
    """The 12B model's layer, on tensors without memory: prefill and a step, or backward passes, packed and not."""
    config = NemotronH_Nano_VL_V2_Config(mamba_backend="cuda").llm_config
    meta = torch.device("meta")
    with meta:
        mixer = MambaMixer(config).to(dtype)
        hidden = torch.empty(1, 3400, 5120, dtype=dtype)
    if with_gradients:
        mixer(hidden, Span([0], [3400], 3400, meta), None).sum().backward()
        packed = Span([0], [3400], 3400, meta)
        packed.samples = torch.empty(1, 3400, dtype=torch.int32, device=meta)
        mixer(hidden, packed, None).sum().backward()
        return
    cache = LayerCache()
    with torch.no_grad():
        mixer(hidden, Span([0], [3400], 3400, meta), cache)
        mixer(hidden[:, :1], Span([3400], [1], 1, meta), cache)


def compile_full_size_layer(capability, dtype, with_gradients=False):
    """The most shared memory that each kernel takes."""
    launches = triton_without_gpu.compile_for(capability)
    scan_configs.configure_scan.cache_clear()
    run_full_size_layer(dtype, with_gradients)
    shared_bytes = {}
    for name, kernel in launches:
        assert kernel.asm["cubin"]
        shared_bytes[name] = max(kernel.metadata.shared, shared_bytes.get(name, 0))
    return shared_bytes


def compile_all():
    results = {"benchmarked": triton_without_gpu.skip_benchmarks()}
    with causal_conv1d_as(None):
        results["inference, sm_90"] = compile_full_size_layer(90, torch.bfloat16)
        results["inference, sm_89"] = compile_full_size_layer(89, torch.float32)  # the most memory on the least
    with causal_conv1d_as(conv_stand_in):
        triton_without_gpu.keep_one_backward_config(min)  # the smallest compile soonest
        results["training, sm_90"] = compile_full_size_layer(90, torch.bfloat16, with_gradients=True)
    return results


if __name__ == "__main__":
    print(json.dumps(interpret() if sys.argv[1] == "interpret" else compile_all()))
