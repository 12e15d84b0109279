"""The parts of the two published configs, which are the defaults."""

from typing import Any

from nemotron_h_vl.radio.configuration_radio import c_radio_v2_h_args

LANGUAGE = {
    "architectures": ["NemotronHForCausalLM"],
    "vocab_size": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "mamba_head_dim": 64,
}
PATCH_COUNTS = {"min_num_patches": 1024, "max_num_patches": 13312}

NANO_OMNI: dict[str, Any] = {
    "llm_config": {
        **LANGUAGE,
        "hidden_size": 2688,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "max_position_embeddings": 262144,
        "eos_token_id": 11,
        "mamba_num_heads": 64,
        "intermediate_size": 1856,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
    },
    "vision_config": {
        **PATCH_COUNTS,
        "args": {**c_radio_v2_h_args(), **PATCH_COUNTS, "register_multiple": 10},
        "video_temporal_patch_size": 2,
        "separate_video_embedder": True,
        "video_target_num_patches": 1024,
        "video_maintain_aspect_ratio": True,
    },
    "sound_config": {},
}

SUPER_VL: dict[str, Any] = {
    "llm_config": {
        **LANGUAGE,
        "hidden_size": 4096,
        "hybrid_override_pattern": (
            "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"
        ),
        "max_position_embeddings": 1048576,
        "eos_token_id": 2,
        "mamba_num_heads": 128,
        "intermediate_size": 2688,
        "n_routed_experts": 512,
        "num_experts_per_tok": 22,
        "moe_intermediate_size": 2688,
        "moe_shared_expert_intermediate_size": 5376,
        "moe_latent_size": 1024,
        "routed_scaling_factor": 5.0,
        "num_nextn_predict_layers": 1,
    },
    "vision_config": {
        **PATCH_COUNTS,
        "hidden_size": 1280,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "mlp_ratio": 4.0,
        "max_img_size": 2048,
        "num_cls_tokens": 3,
        "num_registers": 7,
        "summary_idxs": [0, 1],
        "video_temporal_patch_size": 2,
    },
    "sound_config": None,
}
