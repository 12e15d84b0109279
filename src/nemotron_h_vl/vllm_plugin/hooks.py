"""vLLM's hooks for one architecture's config."""

import logging
from collections.abc import Callable
from importlib import import_module
from typing import TypeVar

OPT_OUT = "NEMOTRON_H_VL_NO_DEFAULTS"
logger = logging.getLogger("vllm.nemotron_h_vl")  # vLLM shows only the loggers beneath its own

Config = TypeVar("Config")


def extend_hook(architecture: str, method: str, then: Callable[[Config], None]) -> None:
    """Have `then` run after vLLM's own `method`, if it has one. A second call changes nothing."""
    hooks = import_module("vllm.model_executor.models.config")
    stock_hook: type = hooks.MODELS_CONFIG_MAP.get(architecture) or hooks.VerifyAndUpdateConfig
    if stock_hook.__module__ == __name__:
        return
    stock_method = getattr(stock_hook, method)

    def extended_method(config: Config) -> None:
        stock_method(config)
        then(config)

    members = {method: staticmethod(extended_method), "__module__": __name__}
    hook = type("CheckpointDefaults", (stock_hook,), members)
    if hasattr(hooks, "register_model_config"):
        hooks.register_model_config(architecture, hook)
    else:  # 0.33 has only the dict
        hooks.MODELS_CONFIG_MAP[architecture] = hook
