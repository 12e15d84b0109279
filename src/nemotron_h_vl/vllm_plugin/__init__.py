"""The entry point in `vllm.general_plugins`. vLLM calls it in each of its processes, whatever model it serves."""

import os

from nemotron_h_vl.vllm_plugin import defaults, speculative
from nemotron_h_vl.vllm_plugin.hooks import OPT_OUT, logger
from nemotron_h_vl.vllm_plugin.versions import find_mismatches

INSTALLERS = {"Nemotron Nano 2 VL": defaults.install_hook, "Parse": speculative.install_hook}


def register() -> None:
    mismatches = find_mismatches()
    for mismatch in mismatches.values():
        logger.warning("Nemotron Nano 2 VL and Parse may not work: %s. Other models are not affected.", mismatch)
    if "vllm" in mismatches or _is_opted_out():
        return
    for model, install_hook in INSTALLERS.items():
        try:
            install_hook()
        except (AttributeError, ImportError, KeyError) as error:  # an error from here would stop every model
            logger.warning("This vLLM is not as expected, so no defaults are set for %s: %r", model, error)


def _is_opted_out() -> bool:
    value = os.environ.get(OPT_OUT, "").lower()
    return value not in ("", "0", "false", "no", "off")
