"""Serve Nano VL with the checkpoint's tile limit and pruning rate, which vLLM itself does not read."""

from typing import Protocol

from nemotron_h_vl.vllm_plugin.hooks import OPT_OUT, extend_hook, logger


class MultiModalConfig(Protocol):
    """What is used here of vLLM's class of this name."""

    mm_processor_kwargs: dict[str, object] | None
    video_pruning_rate: float | None


class ModelConfig(Protocol):
    """What is used here of vLLM's class of this name."""

    hf_config: object
    hf_image_processor_config: dict[str, object]
    multimodal_config: MultiModalConfig | None


def install_hook() -> None:
    extend_hook("NemotronH_Nano_VL_V2", "verify_and_update_model_config", apply_defaults)


def apply_defaults(model_config: ModelConfig) -> None:
    """Fill in what the engine's arguments left open. vLLM lays a request's own values over the result."""
    multimodal = model_config.multimodal_config
    if multimodal is None:
        return
    applied = []

    given = multimodal.mm_processor_kwargs or {}
    max_num_tiles = model_config.hf_image_processor_config.get("max_num_tiles")
    if max_num_tiles is not None and given.get("max_num_tiles") is None:
        multimodal.mm_processor_kwargs = given | {"max_num_tiles": max_num_tiles}
        applied.append(f"max_num_tiles={max_num_tiles}")

    rate = getattr(model_config.hf_config, "video_pruning_rate", None)
    if rate and multimodal.video_pruning_rate is None:
        multimodal.video_pruning_rate = rate
        applied.append(f"video_pruning_rate={rate}")

    if applied:
        logger.info("Serving with the checkpoint's %s. %s=1 turns this off.", " and ".join(applied), OPT_OUT)
