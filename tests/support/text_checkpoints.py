"""Seeded text-only checkpoints with expert layers, in the published layout."""

import json

import torch
from safetensors.torch import save_file
from support import checkpoints

from nemotron_h_vl.hybrid.configuration_nemotron_h import NemotronHConfig
from nemotron_h_vl.hybrid.modeling_nemotron_h import NemotronHForCausalLM

DENSE = checkpoints.LANGUAGE | {"hybrid_override_pattern": "M-M*-"}
# As in Nano Omni, and in a latent space as in Super VL.
EXPERTS = checkpoints.LANGUAGE | {
    "hybrid_override_pattern": "MEM*E",
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}
LATENT = EXPERTS | {"moe_latent_size": 32}
WITH_DRAFT_HEAD = LATENT | {"num_nextn_predict_layers": 1}


def matrix(generator, outputs, inputs, gain=1.0):
    return torch.randn(outputs, inputs, generator=generator) * gain / inputs**0.5


def expert_layer(settings, generator):
    hidden, count = settings["hidden_size"], settings["n_routed_experts"]
    latent = settings.get("moe_latent_size", hidden)
    mlps = {f"experts.{index}": (latent, settings["moe_intermediate_size"]) for index in range(count)}
    mlps["shared_experts"] = (hidden, settings["moe_shared_expert_intermediate_size"])

    tensors = {"gate.weight": matrix(generator, count, hidden)}
    # So large that bfloat16 could not tell them apart.
    tensors["gate.e_score_correction_bias"] = 30 + 0.05 * torch.randn(count, generator=generator)
    for name, (outer, inner) in mlps.items():
        tensors[f"{name}.up_proj.weight"] = matrix(generator, inner, outer)
        tensors[f"{name}.down_proj.weight"] = matrix(generator, outer, inner, 0.3)
    if "moe_latent_size" in settings:
        tensors["fc1_latent_proj.weight"] = matrix(generator, latent, hidden)
        tensors["fc2_latent_proj.weight"] = matrix(generator, hidden, latent)
    return tensors


def make_weights(settings):
    """Nano's language weights, with expert layers where the pattern has them."""
    pattern, generator = settings["hybrid_override_pattern"], torch.Generator().manual_seed(0)
    dense = {name: settings[name] for name in checkpoints.LANGUAGE}
    dense["hybrid_override_pattern"] = pattern.replace("E", "-")
    weights = {
        name.removeprefix("language_model."): tensor
        for name, tensor in checkpoints.make_weights(checkpoints.make_config(**dense)).items()
        if name.startswith("language_model.")
    }
    for mixer in (f"backbone.layers.{index}.mixer" for index, kind in enumerate(pattern) if kind == "E"):
        del weights[f"{mixer}.up_proj.weight"], weights[f"{mixer}.down_proj.weight"]
        weights |= {f"{mixer}.{name}": tensor for name, tensor in expert_layer(settings, generator).items()}
    if settings.get("num_nextn_predict_layers"):
        weights |= draft_head(settings, weights, generator)
    return weights


def draft_head(settings, weights, generator):
    hidden, attention = settings["hidden_size"], f"backbone.layers.{settings['hybrid_override_pattern'].index('*')}."
    tensors = {f"0.{name.removeprefix(attention)}": -weights[name] for name in weights if name.startswith(attention)}
    tensors |= {f"1.mixer.{name}": tensor for name, tensor in expert_layer(settings, generator).items()}
    tensors["0.eh_proj.weight"] = matrix(generator, hidden, 2 * hidden)
    for norm in ("0.enorm", "0.hnorm", "1.norm", "1.final_layernorm"):
        tensors[f"{norm}.weight"] = torch.randn(hidden, generator=generator)
    return {f"mtp.layers.{name}": tensor for name, tensor in tensors.items()}


def make_model(settings=EXPERTS):
    model = NemotronHForCausalLM(NemotronHConfig(**settings))
    model.load_state_dict(make_weights(settings))
    return model.eval()


def write_published(folder, settings, weights=None):
    """Like NVIDIA's repos, it names code of its own."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights or make_weights(settings), folder / "model.safetensors", metadata={"format": "pt"})
    about = {
        "model_type": "nemotron_h",
        "architectures": ["NemotronHForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(about | settings))
    return folder
