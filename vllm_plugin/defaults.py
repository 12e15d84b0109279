"""Serve with the checkpoint's tile limit and pruning rate, which vLLM itself does not read."""

import importlib
import logging
from typing import Any

ARCHITECTURE = "NemotronH_Nano_VL_V2"
OPT_OUT = "NEMOTRON_H_VL_NO_DEFAULTS"
logger = logging.getLogger("vllm.nemotron_h_vl")  # vLLM shows only the loggers beneath its own


def install_hook() -> None:
    """Extend the hook that vLLM has for this architecture, once."""
    hooks = importlib.import_module("vllm.model_executor.models.config")
    stock: Any = hooks.MODELS_CONFIG_MAP[ARCHITECTURE]
    if hasattr(stock, "applies_checkpoint_defaults"):
        return

    class CheckpointDefaults(stock):  # type: ignore[misc]
        applies_checkpoint_defaults = True

        @classmethod
        def verify_and_update_model_config(cls, model_config: Any) -> None:
            super().verify_and_update_model_config(model_config)
            apply_defaults(model_config)

    register = getattr(hooks, "register_model_config", hooks.MODELS_CONFIG_MAP.__setitem__)  # 0.33 has only the dict
    register(ARCHITECTURE, CheckpointDefaults)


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
