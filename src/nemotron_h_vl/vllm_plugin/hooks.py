"""vLLM's hooks for one architecture's config."""

import importlib
import logging
from collections.abc import Callable
from typing import Any

OPT_OUT = "NEMOTRON_H_VL_NO_DEFAULTS"
logger = logging.getLogger("vllm.nemotron_h_vl")  # vLLM shows only the loggers beneath its own


def extend_hook(architecture: str, method: str, then: Callable[[Any], None]) -> None:
    """Have `then` run after vLLM's own `method`, if it has one. A second call changes nothing."""
    hooks = importlib.import_module("vllm.model_executor.models.config")
    stock: Any = hooks.MODELS_CONFIG_MAP.get(architecture) or hooks.VerifyAndUpdateConfig
    if stock.__module__ == __name__:
        return
    first = getattr(stock, method)

    def both(config: Any) -> None:
        first(config)
        then(config)

    register = getattr(hooks, "register_model_config", hooks.MODELS_CONFIG_MAP.__setitem__)  # 0.33 has only the dict
    register(architecture, type("CheckpointDefaults", (stock,), {method: staticmethod(both), "__module__": __name__}))
