"""The places where `generate` has to be adapted. transformers keeps them private, so they get names of our own here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from transformers import Cache, GenerationConfig, GenerationMixin, PreTrainedTokenizerBase
from transformers.generation.candidate_generator import CandidateGenerator
from transformers.generation.configuration_utils import GenerationMode

from nemotron_h_vl.hf.compat import CACHE_NAME

# What a loop takes for itself. Its other arguments are for the model.
LOOP_ARGUMENTS = (
    "assistant_model",
    "assistant_tokenizer",
    "generation_config",
    "inputs_tensor",
    "logits_processor",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
)
LATE_STOP_CHECK = "_reads_stop_flag_late"


@dataclass
class DecodingLoop:
    """One of transformers' decoding loops, about to run. The arguments may still be changed."""

    kind: Literal["sampling", "beams", "assisted"]  # greedy decoding is a case of sampling
    function: Callable[..., Any]
    input_ids: Tensor
    arguments: dict[str, Any]

    def run(self) -> Any:
        return self.function(self.input_ids, **self.arguments)

    @property
    def config(self) -> GenerationConfig:
        """This call's own copy."""
        config: GenerationConfig = self.arguments["generation_config"]
        return config

    @property
    def model_arguments(self) -> dict[str, Any]:
        return {name: value for name, value in self.arguments.items() if name not in LOOP_ARGUMENTS}

    @property
    def caller_gets_cache(self) -> bool:
        is_callers = getattr(self.arguments.get(CACHE_NAME), "_is_user_defined", False)
        return bool(is_callers or self.config.return_dict_in_generate)

    def read_stop_flag_late(self) -> None:
        """Let the host queue a step before it knows whether the last one ended the answer. 5.17 does not on CUDA."""
        setattr(self.config, LATE_STOP_CHECK, True)


def mark_as_callers(cache: Cache, is_callers: bool) -> None:
    """Tell transformers whether the caller of `generate` will read this cache afterwards."""
    cache._is_user_defined = is_callers  # type: ignore[attr-defined]


def choose_option(name: str, given: Any, *configs: GenerationConfig | None) -> Any:
    """For an option of our own, in transformers' order: the keyword, then each config. None if nothing says."""
    choices = [given, *(getattr(config, name, None) for config in configs)]
    return next((choice for choice in choices if choice is not None), None)


def is_derived_from_model_config(settings: GenerationConfig) -> bool:
    """As it is when a checkpoint has no generation_config.json."""
    return bool(settings._from_model_config)


class GenerationHooks(GenerationMixin):
    """A subclass provides the first three methods. The rest lead transformers to them."""

    def prepare_cache(
        self, settings: GenerationConfig, model_arguments: dict[str, Any], mode: GenerationMode, batch_size: int
    ) -> None:
        """Put a cache among the arguments. This is the first place where all the options are settled."""
        raise NotImplementedError

    def run_decoding_loop(self, loop: DecodingLoop) -> Any:
        raise NotImplementedError

    def make_candidate_generator(
        self,
        make: Callable[[dict[str, Any]], CandidateGenerator],
        model_arguments: dict[str, Any],
        settings: GenerationConfig,
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> CandidateGenerator:
        """`make` gives transformers' source of draft tokens, from the arguments that an assistant is to get."""
        raise NotImplementedError

    def _prepare_cache_for_generation(  # type: ignore[override]
        self,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        self.prepare_cache(generation_config, model_kwargs, generation_mode, batch_size)

    def _sample(self, input_ids: Tensor, **kwargs: Any) -> Any:  # type: ignore[override]
        return self.run_decoding_loop(DecodingLoop("sampling", super()._sample, input_ids, kwargs))  # type: ignore[misc]

    def _beam_search(self, input_ids: Tensor, **kwargs: Any) -> Any:  # type: ignore[override]
        return self.run_decoding_loop(DecodingLoop("beams", super()._beam_search, input_ids, kwargs))  # type: ignore[misc]

    # `generate` passes `inputs_tensor` only if it finds the name in this signature.
    def _assisted_decoding(  # type: ignore[override]
        self, input_ids: Tensor, inputs_tensor: Tensor | None = None, **kwargs: Any
    ) -> Any:
        arguments = kwargs | {"inputs_tensor": inputs_tensor}
        return self.run_decoding_loop(DecodingLoop("assisted", super()._assisted_decoding, input_ids, arguments))  # type: ignore[misc]

    def _get_candidate_generator(self, model_kwargs: dict[str, Any], **kwargs: Any) -> Any:  # type: ignore[override]
        make_in_transformers = super()._get_candidate_generator  # type: ignore[misc]

        def make(arguments: dict[str, Any]) -> CandidateGenerator:
            return make_in_transformers(model_kwargs=arguments, **kwargs)

        settings = kwargs["generation_config"]
        return self.make_candidate_generator(make, model_kwargs, settings, kwargs["target_tokenizer"])

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: GenerationConfig) -> bool:
        """transformers reads the stop flag late only for a model that it believes to be compiled."""
        return getattr(generation_config, LATE_STOP_CHECK, False)
