"""Serve Parse with speculative decoding by its multi-token prediction head, which vLLM itself leaves off."""

from importlib import import_module
from typing import Protocol

from nemotron_h_vl.vllm_plugin.defaults import ModelConfig
from nemotron_h_vl.vllm_plugin.hooks import OPT_OUT, extend_hook, logger

TARGET = "RadioMBartPrefixForCausalLM"
PROPOSER = "ParseAuxMTPModel"


class VllmConfig(Protocol):
    """What is used here of vLLM's class of this name."""

    model_config: ModelConfig
    parallel_config: object
    speculative_config: object | None


def install_hook() -> None:
    registry = import_module("vllm.model_executor.models").ModelRegistry
    supported = registry.get_supported_archs()
    missing = [name for name in (TARGET, PROPOSER) if name not in supported]
    if missing:
        raise KeyError(f"it has no {' and no '.join(missing)}")
    extend_hook(TARGET, "verify_and_update_config", turn_on_speculative_decoding)


def turn_on_speculative_decoding(config: VllmConfig) -> None:
    has_draft_head = getattr(config.model_config.hf_config, "num_extra_heads", 0)
    if config.speculative_config is not None or not has_draft_head:
        return
    config.speculative_config = import_module("vllm.config").SpeculativeConfig(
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
