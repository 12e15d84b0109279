"""A chat that computes only what each turn adds."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature, GenerationConfig

from nemotron_h_vl.chat.prefix_cache import History, PrefixCache
from nemotron_h_vl.chat.reasoning import with_flag
from nemotron_h_vl.chat.replies import THINKING_PROMPT_END, Reply, split_reasoning, split_tool_calls
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.media.images import Images, each_image
from nemotron_h_vl.media.videos import Videos, each_video
from nemotron_h_vl.nano.modeling_nemotron_h_vl import NemotronH_Nano_VL_V2
from nemotron_h_vl.nano.processing_nemotron_h_vl import NemotronNanoVLV2Processor
from nemotron_h_vl.nano.video_processing import TileCache
from nemotron_h_vl.prompts.chat_templates import Tool
from nemotron_h_vl.prompts.messages import GivenMessage, Part, text_part
from nemotron_h_vl.prompts.options import MEDIA_KEYS, MEDIA_OPTIONS

TURN_TOKEN = "<SPECIAL_11>"
MAX_ANSWER_TOKENS = 1024
MAX_THINKING_TOKENS = 16384
PROCESSOR_OPTIONS = {*MEDIA_OPTIONS, "chat_template", "sanitize_control_tokens"}


class Conversation:
    """Holds `messages`, which the caller may edit, and answers as a fresh run on all of them would.

    The template rewrites the model's own turns, and a recurrent state cannot be rolled back. So the cache is kept from
    just before the generation prompt, and each answer is generated on a copy.

    `think` switches reasoning; with None, the flags in the messages do. `options` are those of the processor.
    """

    def __init__(
        self,
        model: NemotronH_Nano_VL_V2,
        processor: NemotronNanoVLV2Processor,
        messages: Iterable[GivenMessage] = (),
        *,
        tools: Sequence[Tool] | None = None,
        think: bool | None = None,
        **options: Any,
    ) -> None:
        misplaced = ", ".join(sorted(options.keys() - PROCESSOR_OPTIONS))
        if misplaced:
            raise TypeError(f"{misplaced} is not an option for images or videos. Options of generate go to ask().")
        self.model = model
        self.processor = processor
        self.messages = list(messages)
        self.tools = tools
        self.think = think
        self.options = options
        self._prefix_cache = PrefixCache()
        self._tile_cache: TileCache = {}

    def ask(
        self, content: str | Sequence[Part], *, images: Images = None, videos: Videos = None, **options: Any
    ) -> Reply:
        """Add a user's message, as text or as a list of parts, and `reply` to it. After an error, nothing is added."""
        if not isinstance(content, str | list | tuple):
            raise TypeError(f"A message is a string or a list of parts, not {type(content).__name__}.")
        parts: list[Part] = [{"type": "image", "image": image} for image in each_image(images)]
        parts += [{"type": "video", "video": video} for video in each_video(videos)]
        parts += [text_part(content)] if isinstance(content, str) else content
        return self._continue([{"role": "user", "content": parts}], **options)

    def reply(self, **options: Any) -> Reply:
        """Add the model's reply to `messages`. The options are `think` and those of `generate`."""
        return self._continue([], **options)

    @torch.no_grad()
    def _continue(
        self,
        added: list[GivenMessage],
        think: bool | None = None,
        video_pruning_rate: float | None = None,
        **options: Any,
    ) -> Reply:
        self._check_options(options)
        if think is None:
            think = self.think
        if video_pruning_rate is None:
            video_pruning_rate = self.model.video_pruning_rate
        pruning_rate = check_pruning_rate(video_pruning_rate)

        inputs = self._encode(with_flag([*self.messages, *added], think))
        ids = inputs["input_ids"][0]
        media = {key: inputs[key] for key in MEDIA_KEYS if key in inputs}
        history = History(ids[: self._start_of_generation_prompt(ids)], media, pruning_rate)
        cache, reused = self._prefix_cache.advance(self.model, history)

        thinking = self._opens_reasoning(ids)
        tokens = self._generate(ids, copy.deepcopy(cache), thinking, options)
        finished = tokens[-1] in self._stop_ids(options)
        text = self.processor.tokenizer.decode(tokens[:-1] if finished else tokens)
        reasoning, rest = split_reasoning(text, thinking)
        answer, tool_calls = split_tool_calls(rest)
        reply = Reply(answer, reasoning, tool_calls, finished, prompt_tokens=len(ids), reused_tokens=reused)
        self.messages += [*added, reply.as_message()]
        return reply

    def _generation_config(self, options: dict[str, Any]) -> GenerationConfig:
        config: GenerationConfig = options.get("generation_config") or self.model.generation_config
        return config

    def _check_options(self, options: dict[str, Any]) -> None:
        misplaced = ", ".join(sorted(options.keys() & MEDIA_OPTIONS))
        if misplaced:
            raise TypeError(f"{misplaced} holds for the whole conversation. Pass it to Conversation().")
        replies = options.get("num_return_sequences") or self._generation_config(options).num_return_sequences or 1
        if replies > 1:
            raise ValueError("A conversation has one reply to each message, so num_return_sequences must be 1.")

    def _encode(self, messages: Sequence[GivenMessage]) -> BatchFeature:
        inputs: BatchFeature = self.processor.apply_chat_template(
            messages,
            tools=self.tools,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            _tile_cache=self._tile_cache,
            **self.options,
        )
        return inputs

    def _start_of_generation_prompt(self, ids: Tensor) -> int:
        """With a template that has no turn token, it is the last id: `generate` needs one that is not cached."""
        turn_id = self.processor.tokenizer.convert_tokens_to_ids(TURN_TOKEN)
        turn_starts = (ids == turn_id).nonzero()
        return int(turn_starts[-1]) if len(turn_starts) else len(ids) - 1

    def _opens_reasoning(self, ids: Tensor) -> bool:
        # Each token has at least one character.
        ending: str = self.processor.tokenizer.decode(ids[-len(THINKING_PROMPT_END) :])
        return ending.endswith(THINKING_PROMPT_END)

    def _generate(self, ids: Tensor, cache: NemotronHCache, thinking: bool, options: dict[str, Any]) -> list[int]:
        """The new tokens. The cache is given away: a GPU may then start a step before the last one's token is read."""
        config = self._generation_config(options)
        defaults: dict[str, Any] = {}
        if options.get("stop_strings") or config.stop_strings:
            defaults["tokenizer"] = self.processor.tokenizer
        if not (options.get("max_length") or config.max_length or config.max_new_tokens):
            defaults["max_new_tokens"] = MAX_THINKING_TOKENS if thinking else MAX_ANSWER_TOKENS
        prompt = ids[None].to(self.model.device)
        fixed = {"attention_mask": torch.ones_like(prompt), "return_dict_in_generate": False}
        sequences = self.model.generate(prompt, cache=cache, _discard_cache=True, **(defaults | options | fixed))
        tokens: list[int] = sequences[0, len(ids) :].tolist()
        return tokens

    def _stop_ids(self, options: dict[str, Any]) -> list[int]:
        one_or_several = (
            options.get("eos_token_id")
            or self._generation_config(options).eos_token_id
            or self.model.generation_config.eos_token_id
        )
        return torch.as_tensor(one_or_several or []).flatten().tolist()
