"""Answer a request with a `Conversation`, on the caches of earlier ones."""

import secrets
from collections.abc import Sequence
from typing import Any

import torch

from nemotron_h_vl.chat.conversation import Conversation
from nemotron_h_vl.checkpoints.exhaustion import is_out_of_memory
from nemotron_h_vl.media.files import is_data_url
from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.prompts.messages import GivenMessage
from nemotron_h_vl.server.caches import CachePool
from nemotron_h_vl.server.logprobs import Logprobs
from nemotron_h_vl.server.messages import media_options, read_messages
from nemotron_h_vl.server.pieces import Listener
from nemotron_h_vl.server.requests import ChatRequest
from nemotron_h_vl.server.sampling import penalties, sampling_options
from nemotron_h_vl.server.settings import Settings
from nemotron_h_vl.server.sources import allowed_source
from nemotron_h_vl.server.turn import Turn

FRAME_OPTIONS = {"fps", "num_frames"}  # each excludes the other


class Engine:
    """For one thread. Nothing else may change the model, or draw random numbers, while it runs."""

    def __init__(self, model: MultimodalModel, processor: MultimodalProcessor, settings: Settings) -> None:
        self.model = model
        self.processor = processor
        self.settings = settings
        self.pool = CachePool(settings.max_cache_bytes)
        text_config = model.config.get_text_config()
        self.context_length: int = text_config.max_position_embeddings
        self.vocabulary_size: int = text_config.vocab_size

    def answer(self, request: ChatRequest, listener: Listener) -> None:
        try:
            self._answer(request, listener)
        except Exception as error:
            if is_out_of_memory(error):
                self.pool.clear()
            raise

    def _answer(self, request: ChatRequest, listener: Listener) -> None:
        highest_id = max(request.logit_bias, default=0)
        if highest_id >= self.vocabulary_size:
            raise ValueError(f"logit_bias has the id {highest_id}, but the last one is {self.vocabulary_size - 1}.")
        options = self._reply_options(request)
        processor_options = self._processor_options(request)
        messages: Sequence[GivenMessage] = read_messages(request.messages, self._find_source)
        if options["do_sample"]:  # always, or one request's seed would decide the next one's answer
            torch.manual_seed(secrets.randbits(63) if request.seed is None else request.seed)

        for choice in range(request.n):
            processors = penalties(request, self.model.generation_config)
            logprobs = None
            if request.logprobs:
                logprobs = Logprobs(self.processor.tokenizer, request.top_logprobs, request.return_tokens_as_token_ids)
                processors.insert(0, logprobs)
            turn = Turn(choice, self.pool, logprobs, listener)
            conversation = Conversation(
                self.model,
                self.processor,
                messages,
                tools=request.tools or None,
                think=request.think,
                _prefix_cache=turn,
                **processor_options,
            )
            reply = conversation.reply(logits_processor=processors, streamer=turn, on_delta=turn.on_delta, **options)
            turn.finish(reply)
            messages = conversation.messages[:-1]  # their media are decoded now

    def _reply_options(self, request: ChatRequest) -> dict[str, Any]:
        has_nothing_to_call = not request.tools and request.tool_choice == "auto"
        return sampling_options(request, self.model.generation_config) | {
            "max_new_tokens": self._max_new_tokens(request),
            "stop": request.stop,
            "thinking_budget": request.thinking_token_budget,
            "response_format": request.response_format.model_dump(by_alias=True, exclude_none=True),
            "tool_choice": "none" if has_nothing_to_call else request.tool_choice,
            "parallel_tool_calls": request.parallel_tool_calls,
            "video_pruning_rate": self.settings.video_pruning_rate,
        }

    def _max_new_tokens(self, request: ChatRequest) -> int:
        asked = request.max_completion_tokens or request.max_tokens
        if asked is not None and asked > self.context_length:
            raise ValueError(f"max_tokens is {asked:,}, and the model's context is {self.context_length:,}. Lower it.")
        length = asked or self.settings.max_new_tokens
        if request.min_tokens > length:
            raise ValueError(f"min_tokens is {request.min_tokens:,}, and max_tokens only {length:,}.")
        return length

    def _processor_options(self, request: ChatRequest) -> dict[str, Any]:
        asked = media_options(request, self.processor.low_detail)
        replaced = FRAME_OPTIONS if asked.keys() & FRAME_OPTIONS else set()
        defaults = {name: value for name, value in self.settings.processor_options.items() if name not in replaced}
        names_files = self.settings.allow_urls or bool(self.settings.allowed_folders)
        return defaults | asked | {"allow_paths_and_urls": names_files}

    def _find_source(self, kind: str, url: str) -> object:
        """What a path or a URL names may have changed, so that is read again."""
        decoded = self.pool.find_decoded(kind, url) if is_data_url(url) else None
        return allowed_source(url, self.settings) if decoded is None else decoded
