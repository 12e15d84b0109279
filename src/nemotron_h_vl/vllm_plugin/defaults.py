"""Serve Nano VL with the checkpoint's tile limit and pruning rate, which vLLM itself does not read."""

from typing import Any

from nemotron_h_vl.vllm_plugin.hooks import OPT_OUT, extend_hook, logger


def install_hook() -> None:
    extend_hook("NemotronH_Nano_VL_V2", "verify_and_update_model_config", apply_defaults)


def apply_defaults(model_config: Any) -> None:
    """Fill in what the engine's arguments left open. vLLM lays a request's own values over the result."""
    if (media := model_config.multimodal_config) is None:
        return
    given, applied = media.mm_processor_kwargs or {}, []
    tiles = model_config.hf_image_processor_config.get("max_num_tiles")
    if tiles is not None and given.get("max_num_tiles") is None:
        media.mm_processor_kwargs = given | {"max_num_tiles": tiles}
        applied.append(f"max_num_tiles={tiles}")
    rate = getattr(model_config.hf_config, "video_pruning_rate", None)
    if rate and media.video_pruning_rate is None:
        media.video_pruning_rate = rate
        applied.append(f"video_pruning_rate={rate}")
    if applied:
        logger.info("Serving with the checkpoint's %s. %s=1 turns this off.", " and ".join(applied), OPT_OUT)
