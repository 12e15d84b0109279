"""What every model here shares in `generate`: its cache, how the steps run, and speculative decoding."""

from collections.abc import Callable, Collection
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    CompileConfig,
    GenerationConfig,
    LogitsProcessorList,
    PrefixConstrainedLogitsProcessor,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.generation.candidate_generator import CandidateGenerator
from transformers.generation.configuration_utils import GenerationMode

from nemotron_h_vl.decoding.assisted import decode_as_assistant, decode_as_target, shorten_drafts
from nemotron_h_vl.decoding.capturable import OWN_PACKAGE
from nemotron_h_vl.decoding.ended_rows import BeamRollback, PaddingRollback
from nemotron_h_vl.decoding.graph_slot import CapturableDecoder, GraphRunner, free_unused_memory, slot_of
from nemotron_h_vl.decoding.rollback import RollbackCache, run_reversibly
from nemotron_h_vl.decoding.runners import choose_runner
from nemotron_h_vl.decoding.shared_prompt import SharedPrompt, may_treat_rows_differently
from nemotron_h_vl.decoding.speculative import Speculation
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.hf.generation import DecodingLoop, GenerationHooks
from nemotron_h_vl.layers.stack import Runner, run_eagerly


class DecodingMixin(GenerationHooks):
    """Goes ahead of `PreTrainedModel`. The model's `forward` takes a `_runner`, and runs its decoder's layers on it."""

    config: PreTrainedConfig

    @property
    def capturable_decoder(self) -> CapturableDecoder:
        raise NotImplementedError

    def new_cache(self) -> RollbackCache:
        raise NotImplementedError

    def media_token_ids(self) -> Collection[int]:
        return ()

    def arguments_for_assistant(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name != "_runner"}

    def release_cuda_graph(self) -> None:
        """Free the CUDA graph that `generate` keeps between calls, and its buffers. The next call captures another."""
        slot_of(self).release()
        free_unused_memory()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A step whose token was guessed has been computed already, so it does not reach `forward`."""
        forward = super().__call__  # type: ignore[misc]
        speculation: Speculation | None = kwargs.pop("_speculation", None)
        if speculation is None:
            return forward(*args, **kwargs)
        return speculation.step(forward, kwargs)

    def get_compiled_call(self, compile_config: CompileConfig | None) -> Callable[..., Any]:
        """`forward` as a whole does not compile. The static step takes the `compile_config`."""
        return self.__call__

    def prepare_cache(
        self, settings: GenerationConfig, model_arguments: dict[str, Any], mode: GenerationMode, batch_size: int
    ) -> None:
        cache = model_arguments.get(CACHE_NAME)
        _check_cache_options(settings, needs_cache=cache is not None or mode == GenerationMode.ASSISTED_GENERATION)
        if cache is None and settings.use_cache:
            model_arguments[CACHE_NAME] = self.new_cache()

    def run_decoding_loop(self, loop: DecodingLoop) -> Any:
        cache: RollbackCache | None = loop.arguments.get(CACHE_NAME)
        if cache is None:
            return loop.run()
        if loop.kind == "assisted":
            return decode_as_target(loop, self._prefill_without_decoding)
        if loop.kind == "sampling" and loop.config.is_assistant:
            return decode_as_assistant(loop, self._prefill_without_decoding)

        speculation: Speculation | None = loop.arguments.get("_speculation")
        width = 1 if speculation is None else speculation.width
        with choose_runner(self.capturable_decoder, self.config.get_text_config(), loop, width) as runner:
            if speculation is not None:
                speculation.has_fixed_width = runner is not run_eagerly
            loop.arguments["_runner"] = self._share_prompt(loop, cache, runner)
            if isinstance(runner, GraphRunner) and speculation is None and _can_take_an_extra_step(loop):
                loop.read_stop_flag_late()
            rollback = _watch_for_ended_rows(loop, cache)
            output = loop.run()
            if speculation is not None:
                speculation.finish(cache)
            if rollback is not None:
                rollback.finish()
        return output

    def _share_prompt(self, loop: DecodingLoop, cache: RollbackCache, runner: Runner) -> Runner:
        """For beams and return sequences. A given cache may have a row for each prompt, or one for each copy."""
        copies = max(loop.config.num_beams or 1, loop.config.num_return_sequences or 1)
        has_row_for_each_prompt = cache.batch_size * copies == len(loop.input_ids)
        if copies == 1 or (cache.is_initialized and not has_row_for_each_prompt):
            return runner
        cache.batch_repeat_interleave(copies)
        if may_treat_rows_differently(self.capturable_decoder.modules()):
            return runner
        prompt = SharedPrompt(copies, runner)
        loop.arguments["logits_processor"] = LogitsProcessorList([*loop.arguments["logits_processor"], prompt])
        return prompt.run

    def _prefill_without_decoding(self, input_ids: Tensor, new: int, arguments: dict[str, Any]) -> None:
        inputs = self.prepare_inputs_for_generation(
            input_ids, next_sequence_length=new, is_first_iteration=True, **arguments
        )
        self(**inputs)

    def make_candidate_generator(
        self,
        make: Callable[[dict[str, Any]], CandidateGenerator],
        model_arguments: dict[str, Any],
        settings: GenerationConfig,
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> CandidateGenerator:
        source = make(self.arguments_for_assistant(model_arguments))
        shorten_drafts(source, self.media_token_ids(), settings.stop_strings, tokenizer)
        return source

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        kwargs.pop("tokenizer", None)  # it is for stop strings, but `generate` passes it on to `forward` too
        cache: RollbackCache | None = kwargs.get(CACHE_NAME)
        if cache is not None and kwargs.get("_runner") is run_reversibly:
            # In its first round, the assisted loop would repeat the prompt.
            kwargs["next_sequence_length"] = input_ids.shape[1] - cache.get_seq_length()
        if kwargs.get("next_sequence_length") == 1 and not kwargs.get("is_first_iteration"):
            # A generated token is never masked. Reading that from the mask would make the host wait for the device.
            kwargs["attention_mask"] = None
            kwargs["position_ids"] = None

        inputs: dict[str, Any] = super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        if cache is not None and inputs.get("input_ids") is not None:
            _continue_cache(inputs, cache)
        return inputs

    def generate_batch(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.init_continuous_batching()

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            "transformers' continuous batching cannot hold this model's cache. Pass generate a padded batch, or serve "
            "many requests with vLLM, which loads the same checkpoint."
        )


def narrow_mask(attention_mask: Tensor | None, kept: Tensor, past: int) -> Tensor:
    """The mask, with zeros also where `kept`, which covers the positions after `past`, is False."""
    kept = F.pad(kept, (past, 0), value=True)
    if attention_mask is None:
        return kept
    return attention_mask * kept.to(attention_mask.device)


def _check_cache_options(settings: GenerationConfig, needs_cache: bool) -> None:
    kind = settings.cache_implementation
    if kind not in (None, "dynamic", "static"):
        raise ValueError(f"cache_implementation={kind!r} is not supported. Choose 'static', or leave it out.")
    if settings.compile_config is not None and kind != "static":
        raise ValueError("compile_config needs cache_implementation='static'.")
    if kind == "static" and settings.output_attentions:
        raise ValueError("output_attentions does not work with cache_implementation='static'. Leave out one.")
    if not settings.use_cache and (needs_cache or kind == "static"):
        raise ValueError(
            "use_cache=False rules out a given cache, a static one and speculative decoding. Leave it out."
        )


def _continue_cache(inputs: dict[str, Any], cache: RollbackCache) -> None:
    ids = inputs["input_ids"]
    mask = inputs.get("attention_mask")
    past = cache.get_seq_length()
    if past and mask is not None and mask.shape[-1] == ids.shape[1]:
        raise ValueError(
            f"attention_mask leaves out the cache's {past} positions. If prefill_chunk_size is set, unset it: "
            "this release of transformers cannot use it after a cache."
        )
    if cache.trailing_padding is not None:
        kept = torch.ones_like(ids, dtype=torch.bool)
        kept[:, 0] = ids[:, 0] != cache.trailing_padding.to(ids.device)
        inputs["attention_mask"] = narrow_mask(mask, kept, past)


def _watch_for_ended_rows(loop: DecodingLoop, cache: RollbackCache) -> PaddingRollback | BeamRollback | None:
    if not loop.caller_gets_cache:
        return None
    criteria = loop.arguments["stopping_criteria"]
    rollback: PaddingRollback | BeamRollback
    if loop.kind == "beams":
        rollback = BeamRollback(criteria, cache, loop.config)
    elif len(loop.input_ids) > 1:
        rollback = PaddingRollback(criteria, cache)
    else:  # the loop ends with its only row
        return None
    loop.arguments["stopping_criteria"] = rollback
    return rollback


def _can_take_an_extra_step(loop: DecodingLoop) -> bool:
    """Reading the stop flag late runs one step too many. Neither the cache nor the caller's own code may see that."""
    if loop.caller_gets_cache:
        return False
    for callback in (*loop.arguments["logits_processor"], *loop.arguments["stopping_criteria"]):
        is_callers = not type(callback).__module__.startswith(("transformers.", f"{OWN_PACKAGE}."))
        if is_callers or isinstance(callback, PrefixConstrainedLogitsProcessor):
            return False
    return True
