"""Hold the CUDA back end to the torch one. test_gpu.py calls this; without a GPU it runs as a script.

python backend_checks.py {interpret,compile}
"""

import json
import sys

import torch
from peft import LoraConfig, get_peft_model
from support import checkpoints, scattered_mask, text_ids

from nemotron_h_vl import LORA_TARGETS, NemotronH_Nano_VL_V2_Config, NemotronHCache
from nemotron_h_vl.hybrid.mamba import MambaMixer
from nemotron_h_vl.layers.cache import LayerCache
from nemotron_h_vl.layers.padding import Span
from nemotron_h_vl.ops import mamba_cuda

# The convolution kernel takes a view of the projection only if the widths are multiples of 8.
ALIGNED = {"hybrid_override_pattern": "M*", "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2}
UNALIGNED = {"hybrid_override_pattern": "M", "mamba_num_heads": 2, "mamba_head_dim": 6, "ssm_state_size": 5}
UNALIGNED |= {"n_groups": 1, "chunk_size": 12, "time_step_limit": (0.03, 0.15)}


def exercise(model, backend, length):
    """Logits from a padded batch in pieces and steps, and gradients through two pieces."""
    model.config.mamba_backend = backend
    ids, mask = text_ids(2, length + 6).to(model.device), scattered_mask(2, length + 6, seed=1).to(model.device)
    mask[0], mask[1, -2:] = 1, 1

    def run(sizes):
        cache, pieces = NemotronHCache(model.config), ids[:, : sum(sizes)].split(sizes, dim=1)
        logits = [model(x, mask[:, : cache.get_seq_length() + x.shape[1]], cache=cache).logits for x in pieces]
        return torch.cat(logits, dim=1)

    with torch.no_grad():
        results = {"logits": run([length, 3, 1, 1, 1])}
    parameters = dict(model.language_model.backbone.layers[0].named_parameters())
    gradients = torch.autograd.grad(run([length, 3])[..., 50].sum(), list(parameters.values()))
    return results | dict(zip(parameters, gradients, strict=True))


def worst_difference(model, length):
    """Between the back ends, relative to the largest value of each result."""
    got, want = (exercise(model, backend, length) for backend in ("cuda", "torch"))
    differences = [(got[name] - want[name]).float().abs().max() / want[name].abs().max() for name in want]
    return torch.stack(differences).max().item()


def packing_errors(model, sizes):
    """Packed rows against their samples alone in torch: the worst relative difference, and the most that leaks."""
    ids, weights = text_ids(1, sum(sizes)).to(model.device), torch.linspace(-1, 1, sum(sizes), device=model.device)
    embeds = model.get_input_embeddings()(ids).detach().requires_grad_()
    wanted = [embeds, *model.language_model.backbone.layers.parameters()]
    positions = torch.cat([torch.arange(size) for size in sizes])[None].to(model.device)
    packed = model(inputs_embeds=embeds, position_ids=positions).logits
    model.config.mamba_backend = "torch"
    alone = torch.cat([model(inputs_embeds=part).logits for part in embeds.split(sizes, dim=1)], dim=1)
    got, want = ([x, *torch.autograd.grad(x[0, :, 50] @ weights, wanted, retain_graph=True)] for x in (packed, alone))
    difference = max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(got, want, strict=True))
    (gradient,) = torch.autograd.grad(packed.split(sizes, dim=1)[-2].sum(), embeds)
    *earlier, own, later = gradient.split(sizes, dim=1)
    return difference, (torch.cat([*earlier, later], dim=1).abs().max() / own.abs().max()).item()


def adapters_without_gradient(model):
    adapted = get_peft_model(model, LoraConfig(target_modules=LORA_TARGETS, init_lora_weights=False)).train()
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


def interpret():
    cases = {"aligned": (ALIGNED, torch.float32), "unaligned": (UNALIGNED, torch.float32)}
    cases["bfloat16"] = (UNALIGNED | {"mamba_head_dim": 80, "ssm_state_size": 128}, torch.bfloat16)
    return interpret_training() | {
        name: worst_difference(checkpoints.make_model(**sizes).to(dtype), 19) for name, (sizes, dtype) in cases.items()
    }


def run_full_size_layer():
    """Prefill, a step and backward passes, packed and not, of the 12B model's layer, on tensors without memory."""
    config, meta = NemotronH_Nano_VL_V2_Config(mamba_backend="cuda").llm_config, torch.device("meta")
    with meta:
        mixer, hidden, cache = MambaMixer(config).bfloat16(), torch.empty(1, 3400, 5120).bfloat16(), LayerCache()
    mixer(hidden, Span([0], [3400], 3400, meta), None).sum().backward()
    packed = Span([0], [3400], 3400, meta)
    packed.samples = torch.empty(1, 3400, dtype=torch.int32, device=meta)
    mixer(hidden, packed, None).sum().backward()
    with torch.no_grad():
        mixer(hidden, Span([0], [3400], 3400, meta), cache)
        mixer(hidden[:, :1], Span([3400], [1], 1, meta), cache)


if __name__ == "__main__":
    from support import conv_stand_in, triton_without_gpu

    sys.modules["causal_conv1d"] = conv_stand_in
    launches = triton_without_gpu.interpret() if sys.argv[1] == "interpret" else triton_without_gpu.compile_for_sm_90()
    assert not mamba_cuda.missing_packages(), mamba_cuda.describe_missing()
    if sys.argv[1] == "interpret":
        triton_without_gpu.keep_one_config(max)  # the largest blocks make the fewest programs to interpret
        print(json.dumps(interpret()))
    else:
        triton_without_gpu.keep_one_config(min)  # the smallest compile soonest
        run_full_size_layer()
        print(json.dumps({name: [len(kernel.asm["cubin"]), kernel.metadata.shared] for name, kernel in launches}))
