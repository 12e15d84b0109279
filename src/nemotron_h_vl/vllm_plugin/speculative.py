"""Serve Parse with its multi-token prediction head, which vLLM itself leaves off."""

import importlib
from typing import Any

from nemotron_h_vl.vllm_plugin.hooks import OPT_OUT, extend_hook, logger

TARGET, PROPOSER = "RadioMBartPrefixForCausalLM", "ParseAuxMTPModel"


def install_hook() -> None:
    known = importlib.import_module("vllm.model_executor.models").ModelRegistry.get_supported_archs()
    if missing := [name for name in (TARGET, PROPOSER) if name not in known]:
        raise KeyError(f"it has no {' and no '.join(missing)}")
    extend_hook(TARGET, "verify_and_update_config", turn_on_drafts)


def turn_on_drafts(config: Any) -> None:
    if config.speculative_config is not None or not getattr(config.model_config.hf_config, "num_extra_heads", 0):
        return
    config.speculative_config = importlib.import_module("vllm.config").SpeculativeConfig(
        method="mtp",
        num_speculative_tokens=1,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    if not getattr(config, "use_v2_model_runner", True):  # the older runner would refuse to start
        config.speculative_config = None
        logger.warning("Serving without the checkpoint's draft head, which needs vLLM's Model Runner V2.")
        return
    logger.info("Serving with the checkpoint's draft head, one token at a time. %s=1 turns this off.", OPT_OUT)
