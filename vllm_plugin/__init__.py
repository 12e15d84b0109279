"""The entry point in `vllm.general_plugins`. vLLM calls it in each of its processes, whatever model it serves."""

import os

from .defaults import OPT_OUT, install_hook, logger
from .versions import find_mismatches


def register() -> None:
    mismatches = find_mismatches()
    for mismatch in mismatches.values():
        logger.warning("Nemotron Nano 2 VL may not work: %s. Other models are not affected by this plugin.", mismatch)
    if "vllm" in mismatches or os.environ.get(OPT_OUT, "").lower() not in ("", "0", "false", "no", "off"):
        return
    try:
        install_hook()
    except (AttributeError, ImportError, KeyError) as error:  # an error from here would stop every model
        logger.warning("This vLLM has no known hook for Nemotron Nano 2 VL, so no defaults are set: %r", error)
