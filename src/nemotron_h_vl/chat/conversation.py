"""A chat that computes only what each turn adds."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from nemotron_h_vl.chat.constraints import Constraints
from nemotron_h_vl.chat.kept_media import keep_media
from nemotron_h_vl.chat.media_decoder import MediaDecoder
from nemotron_h_vl.chat.prefix_cache import CacheKeeper, History, PrefixCache
from nemotron_h_vl.chat.reasoning import with_flag
from nemotron_h_vl.chat.replies import THINKING_PROMPT_END, Reply
from nemotron_h_vl.chat.saved_code import giving_cache_away, up_to_date
from nemotron_h_vl.chat.streaming import Delta, ReplyStreamer, StopStringFound
from nemotron_h_vl.hf.generation import choose_option
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.media.images import Images, each_image
from nemotron_h_vl.media.tiled import Tiled
from nemotron_h_vl.media.videos import Videos, each_video
from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.prompts.chat_templates import Tool
from nemotron_h_vl.prompts.messages import GivenMessage, Part, copy_message, text_part
from nemotron_h_vl.prompts.options import media_options
from nemotron_h_vl.sound.sources import Sounds, each_sound

MAX_ANSWER_TOKENS = 1024
MAX_THINKING_TOKENS = 16384
TEMPLATE_OPTIONS = ("chat_template", "sanitize_control_tokens")
CONSTRAINT_OPTIONS = ("response_format", "thinking_budget", "tool_choice", "parallel_tool_calls", "stop")


class Conversation:
    """Holds `messages`, which the caller may edit, and answers as a fresh run on all of them would.

    The template rewrites the model's own turns, and a recurrent state cannot be rolled back. So the cache is kept from
    just before the generation prompt, and each answer is generated on a copy. Each medium is decoded once,
    in the turn that first sees it, and its part of the message keeps the tiles.

    `think` switches reasoning; with None, the flags in the messages do. `options` are those of the processor.
    """

    def __init__(
        self,
        model: MultimodalModel,
        processor: MultimodalProcessor,
        messages: Iterable[GivenMessage] = (),
        *,
        tools: Sequence[Tool] | None = None,
        think: bool | None = None,
        _prefix_cache: CacheKeeper | None = None,
        **options: Any,
    ) -> None:
        misplaced = ", ".join(sorted(options.keys() - {*media_options(processor), *TEMPLATE_OPTIONS}))
        if misplaced:
            raise TypeError(f"{misplaced} is not an option for images or videos. Options of generate go to ask().")
        self.model = model
        self.processor = processor
        self.messages = list(messages)
        self.tools = tools
        self.think = think
        self.options = options
        self._prefix_cache = _prefix_cache or PrefixCache()

    def ask(
        self,
        content: str | Sequence[Part],
        *,
        images: Images = None,
        videos: Videos = None,
        audio: Sounds = None,
        **options: Any,
    ) -> Reply:
        """Add a user's message, as text or as a list of parts, and `reply` to it. After an error, nothing is added."""
        if not isinstance(content, str | list | tuple):
            raise TypeError(f"A message is a string or a list of parts, not {type(content).__name__}.")
        parts: list[Part] = [{"type": "image", "image": image} for image in each_image(images)]
        parts += [{"type": "video", "video": video} for video in each_video(videos)]
        parts += [{"type": "audio", "audio": sound} for sound in each_sound(audio)]
        parts += [text_part(content)] if isinstance(content, str) else content
        return self._continue([{"role": "user", "content": parts}], **options)

    def reply(self, **options: Any) -> Reply:
        """Add the model's reply to `messages`.

        The options are `think`, `on_delta`, which is called with each piece of text as it is written, those of
        `Constraints`, and those of `generate`.
        """
        return self._continue([], **options)

    @torch.no_grad()
    def _continue(
        self,
        added: list[GivenMessage],
        think: bool | None = None,
        on_delta: Callable[[Delta], object] | None = None,
        **options: Any,
    ) -> Reply:
        self._check_options(options)
        constraints = self._take_constraints(options)
        if think is None:
            think = self.think
        forward_options = self._forward_options(options)

        processor = up_to_date(self.processor)
        decoder = MediaDecoder(processor, self.options)
        kept = keep_media([*self.messages, *added], decoder, self.options.get("video_metadata"))
        ids, media = self._encode(processor, with_flag(kept.for_processor, think), self.tools)
        history = History(ids[: _start_of_generation_prompt(processor, ids)], media, decoder.reader, forward_options)
        cache, reused = self._prefix_cache.advance(self.model, history)

        options |= forward_options
        if options.get("assistant_model") is not None:  # which has no cache of the history
            options |= history.media()
        thinking = self._opens_reasoning(ids)
        streamer = ReplyStreamer(constraints, thinking, on_delta, options.get("streamer"))
        if on_delta is not None or constraints.stop:
            options["streamer"] = streamer
        try:
            tokens = self._generate(ids, copy.deepcopy(cache), thinking, constraints, options)
        except StopStringFound:
            tokens = streamer.tokens
        reply = constraints.read_reply(tokens, thinking, prompt_tokens=len(ids), reused_tokens=reused)
        streamer.finish(reply)
        self.messages[:] = [*kept.messages, reply.as_message()]
        return reply

    def _generation_config(self, options: dict[str, Any]) -> GenerationConfig:
        config: GenerationConfig = options.get("generation_config") or self.model.generation_config
        return config

    def _take_constraints(self, options: dict[str, Any]) -> Constraints:
        taken = {name: options.pop(name) for name in CONSTRAINT_OPTIONS if name in options}
        given = {name: value for name, value in taken.items() if value is not None}
        given["tool_call_format"] = up_to_date(self.processor).tool_call_format
        return Constraints(self.processor.tokenizer, self._stop_ids(options), tools=self.tools, **given)

    def _check_options(self, options: dict[str, Any]) -> None:
        misplaced = ", ".join(sorted(options.keys() & media_options(self.processor)))
        if misplaced:
            raise TypeError(f"{misplaced} holds for the whole conversation. Pass it to Conversation().")
        replies = options.get("num_return_sequences") or self._generation_config(options).num_return_sequences or 1
        if replies > 1:
            raise ValueError("A conversation has one reply to each message, so num_return_sequences must be 1.")

    def _forward_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """The options of `generate` that change what the history computes."""
        configs = (options.get("generation_config"), self.model.generation_config)
        rate = choose_option("video_pruning_rate", options.get("video_pruning_rate"), *configs)
        if rate is None:
            rate = self.model.video_pruning_rate
        forward_options: dict[str, Any] = {"video_pruning_rate": check_pruning_rate(rate)}
        if options.get("adapter_names") is not None:
            forward_options["adapter_names"] = copy.copy(options["adapter_names"])
        return forward_options

    def _encode(
        self, processor: MultimodalProcessor, messages: Sequence[GivenMessage], tools: Sequence[Tool] | None
    ) -> tuple[Tensor, list[Tiled]]:
        """The ids, and the media in the order of their placeholders."""
        options = {name: value for name, value in self.options.items() if name != "video_metadata"}  # already applied
        if options.get("sanitize_control_tokens") is False:
            messages = [_without_written_placeholders(processor, message) for message in messages]
        inputs = processor.apply_chat_template(
            messages,
            tools=tools,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            _skip_pixels=True,
            **options,
        )
        return inputs["input_ids"][0], inputs["media"]

    def _opens_reasoning(self, ids: Tensor) -> bool:
        # Each token has at least one character.
        ending: str = self.processor.tokenizer.decode(ids[-len(THINKING_PROMPT_END) :])
        return ending.endswith(THINKING_PROMPT_END)

    def _generate(
        self,
        ids: Tensor,
        cache: NemotronHCache | None,
        thinking: bool,
        constraints: Constraints,
        options: dict[str, Any],
    ) -> list[int]:
        """The new tokens. The cache is given away: a GPU may then start a step before the last one's token is read."""
        config = self._generation_config(options)
        defaults: dict[str, Any] = {"use_cache": True}  # training often leaves it off in the generation config
        if options.get("stop_strings") or config.stop_strings:
            defaults["tokenizer"] = self.processor.tokenizer
        if not (options.get("max_length") or config.max_length or config.max_new_tokens):
            defaults["max_new_tokens"] = default_length(thinking, constraints.thinking_budget)
        processors = [*(options.get("logits_processor") or ()), *constraints.logits_processors(len(ids), [thinking])]
        options = options | {"logits_processor": LogitsProcessorList(processors)}
        prompt = ids[None].to(self.model.device)
        fixed = {"attention_mask": torch.ones_like(prompt), "return_dict_in_generate": False}
        options = defaults | options | fixed | giving_cache_away(self.model)
        sequences = self.model.generate(prompt, cache=cache, **options)
        tokens: list[int] = sequences[0, len(ids) :].tolist()
        return tokens

    def _stop_ids(self, options: dict[str, Any]) -> list[int]:
        one_or_several = (
            options.get("eos_token_id")
            or self._generation_config(options).eos_token_id
            or self.model.generation_config.eos_token_id
        )
        return torch.as_tensor(one_or_several or []).flatten().tolist()


def default_length(thinking: bool, thinking_budget: int | None = None) -> int:
    """The `max_new_tokens` of a reply for which none is set. It leaves room for an answer after the budget."""
    if not thinking:
        return MAX_ANSWER_TOKENS
    return max(MAX_THINKING_TOKENS, (thinking_budget or 0) + MAX_ANSWER_TOKENS)


def _start_of_generation_prompt(processor: MultimodalProcessor, ids: Tensor) -> int:
    """With a template that has no turn token, it is the last id: `generate` needs one that is not cached."""
    turn_id = processor.tokenizer.convert_tokens_to_ids(processor.turn_token)
    turn_starts = (ids == turn_id).nonzero()
    return int(turn_starts[-1]) if len(turn_starts) else len(ids) - 1


def _without_written_placeholders(processor: MultimodalProcessor, message: GivenMessage) -> GivenMessage:
    """The caller may place images with `<image>`, but one that the model wrote is text."""
    fields = copy_message(message)
    if fields["role"] != "assistant":
        return message
    return {name: _map_strings(value, processor._escape_placeholders) for name, value in fields.items()}


def _map_strings(value: object, change: Callable[[str], str]) -> object:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
