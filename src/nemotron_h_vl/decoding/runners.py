"""Choose how the steps of one call of `generate` run: on a CUDA graph, statically without one, or eagerly."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers import CompileConfig, GenerationConfig, PreTrainedConfig

from nemotron_h_vl.decoding.capturable import find_obstacle, find_placement_obstacle, fingerprint
from nemotron_h_vl.decoding.graph_slot import CapturableDecoder, GraphRunner, GraphSlot
from nemotron_h_vl.decoding.static_step import StaticRunner
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hf.generation import DecodingLoop
from nemotron_h_vl.layers.stack import Runner, run_eagerly

NO_GRAPH_VARIABLE = "NEMOTRON_H_VL_NO_CUDA_GRAPH"


@contextmanager
def choose_runner(
    decoder: CapturableDecoder, config: PreTrainedConfig, loop: DecodingLoop, width: int
) -> Iterator[Runner]:
    """`config` is the decoder's, and a step has `width` positions."""
    settings = loop.config
    compile_config = None if settings.disable_compile else settings.compile_config
    with ExitStack() as held:
        if _wants_graph(settings) and _hold_slot(decoder, config, loop, compile_config, held):
            held.callback(_take_back_buffers, decoder.graph_slot, loop)
            yield GraphRunner(decoder, width, compile_config)
        elif settings.cache_implementation == "static":
            most_new_tokens = (settings.max_length or 0) - loop.input_ids.shape[1]
            yield StaticRunner(width, most_new_tokens, compile_config)
        else:
            yield run_eagerly


def _wants_graph(settings: GenerationConfig) -> bool:
    if settings.disable_compile or os.environ.get(NO_GRAPH_VARIABLE, "0") not in ("", "0"):
        return False
    return settings.cache_implementation != "dynamic" and not settings.output_attentions


def _hold_slot(
    decoder: CapturableDecoder,
    config: PreTrainedConfig,
    loop: DecodingLoop,
    compile_config: CompileConfig | None,
    held: ExitStack,
) -> bool:
    """Whether the steps can run on a graph. Where the user would expect that and they cannot, this says why."""
    slot = decoder.graph_slot
    device = next(decoder.parameters()).device
    is_on_gpu = device.type == "cuda" or loop.input_ids.is_cuda
    if not is_on_gpu and loop.config.cache_implementation != "static":
        return False

    modules = [module for top in decoder.step_modules() for module in top.modules()]
    obstacle = find_obstacle(modules) if is_on_gpu else find_placement_obstacle(modules)
    if obstacle is not None:
        slot.report(obstacle)
        return False
    device = next(modules[0].parameters()).device
    if device.type != "cuda":
        return False

    compiling = None if compile_config is None else compile_config.to_dict()
    held.enter_context(torch.cuda.device(device))
    if not held.enter_context(slot.hold((fingerprint(modules, config), compiling), device)):
        slot.report("Another call of generate is using the model")
        return False
    return True


def _take_back_buffers(slot: GraphSlot, loop: DecodingLoop) -> None:
    """The next call writes to them."""
    cache = loop.arguments[CACHE_NAME]
    if not loop.caller_gets_cache:
        cache.reset()
    elif slot.step is not None:
        slot.step.take_back_from(cache)
