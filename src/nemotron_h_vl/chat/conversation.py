"""A chat that computes only what each turn adds."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemotron_h_vl.chat.replies import THINKING_PROMPT_END, Reply, split_reasoning, split_tool_calls
from nemotron_h_vl.hybrid.cache import NemotronHCache
from nemotron_h_vl.layers.pruning import check_pruning_rate
from nemotron_h_vl.media.images import each_image
from nemotron_h_vl.nano.video_processing import each_video
from nemotron_h_vl.prompts.messages import copy_message
from nemotron_h_vl.prompts.options import MEDIA_KEYS, MEDIA_OPTIONS

TURN_TOKEN = "<SPECIAL_11>"
THINK_FLAG = re.compile("(?<!<)/think|/think(?!>)")  # any but that of </think>
MAX_ANSWER_TOKENS, MAX_THINKING_TOKENS = 1024, 16384


class Snapshot(NamedTuple):
    """A cache, and everything that it was computed from."""

    cache: NemotronHCache
    ids: Tensor
    media: dict[str, Tensor]
    rate: float

    def begins(self, ids: Tensor, media: Mapping[str, Tensor], rate: float) -> bool:
        pairs = [(self.ids, ids), *((own, media.get(key, own[:0])) for key, own in self.media.items())]
        return rate == self.rate and all(torch.equal(own, theirs[: len(own)]) for own, theirs in pairs)


class Conversation:
    """Holds `messages`, which the caller may edit, and answers as a fresh run on all of them would.

    The template rewrites the model's own turns, and a recurrent state cannot be rewound. So the cache is kept from
    just before the generation prompt, and each answer is generated on a copy.

    `think` switches reasoning; with None, the flags in the messages do. `options` are those of the processor.
    """

    def __init__(
        self,
        model: Any,
        processor: Any,
        messages: Iterable[Any] = (),
        *,
        tools: Sequence[Any] | None = None,
        think: bool | None = None,
        **options: Any,
    ) -> None:
        if misplaced := ", ".join(
            sorted(options.keys() - MEDIA_OPTIONS - {"chat_template", "sanitize_control_tokens"})
        ):
            raise TypeError(f"{misplaced} is not an option for images or videos. Options of generate go to ask().")
        self.model, self.processor, self.messages = model, processor, list(messages)
        self.tools, self.think, self.options = tools, think, options
        self._snapshot: Snapshot | None = None
        self._decoded_videos: dict[Any, Tensor] = {}

    def ask(self, content: str | Sequence[Any], *, images: Any = None, videos: Any = None, **options: Any) -> Reply:
        """Add a user's message, as text or as a list of parts, and `reply` to it. After an error, nothing is added."""
        if not isinstance(content, str | list | tuple):
            raise TypeError(f"A message is a string or a list of parts, not {type(content).__name__}.")
        parts: list[Any] = [{"type": "image", "image": image} for image in each_image(images)]
        parts += [{"type": "video", "video": video} for video in each_video(videos)]
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
        return self._continue([{"role": "user", "content": parts}], **options)

    def reply(self, **options: Any) -> Reply:
        """Add the model's reply to `messages`. The options are `think` and those of `generate`."""
        return self._continue([], **options)

    @torch.no_grad()
    def _continue(
        self, added: list[Any], think: bool | None = None, video_pruning_rate: float | None = None, **options: Any
    ) -> Reply:
        model, tokenizer = self.model, self.processor.tokenizer
        if misplaced := ", ".join(sorted(options.keys() & MEDIA_OPTIONS)):
            raise TypeError(f"{misplaced} holds for the whole conversation. Pass it to Conversation().")
        settings = options.get("generation_config") or model.generation_config
        if (options.get("num_return_sequences") or settings.num_return_sequences or 1) > 1:
            raise ValueError("A conversation has one reply to each message, so num_return_sequences must be 1.")
        rate = check_pruning_rate(model.video_pruning_rate if video_pruning_rate is None else video_pruning_rate)
        inputs = self.processor.apply_chat_template(
            with_flag([*self.messages, *added], self.think if think is None else think),
            tools=self.tools,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            _decoded=self._decoded_videos,
            **self.options,
        )
        ids = inputs["input_ids"][0]
        turns = (ids == tokenizer.convert_tokens_to_ids(TURN_TOKEN)).nonzero()
        history_end = int(turns[-1]) if len(turns) else len(ids) - 1
        media = {key: inputs[key] for key in MEDIA_KEYS if key in inputs}
        cache, reused = self._cache_for(ids[:history_end], media, rate)

        thinking = tokenizer.decode(ids[-len(THINKING_PROMPT_END) :]).endswith(THINKING_PROMPT_END)
        if options.get("stop_strings") or settings.stop_strings:
            options.setdefault("tokenizer", tokenizer)
        if not (options.get("max_length") or settings.max_length or settings.max_new_tokens):
            options.setdefault("max_new_tokens", MAX_THINKING_TOKENS if thinking else MAX_ANSWER_TOKENS)
        prompt = ids[None].to(model.device)
        options |= {"attention_mask": torch.ones_like(prompt), "return_dict_in_generate": True}
        tokens = model.generate(prompt, cache=copy.deepcopy(cache), **options).sequences[0, len(ids) :].tolist()

        stops = options.get("eos_token_id") or settings.eos_token_id or model.generation_config.eos_token_id
        finished = tokens[-1] in torch.as_tensor(stops or []).flatten().tolist()
        reasoning, rest = split_reasoning(tokenizer.decode(tokens[:-1] if finished else tokens), thinking)
        answer, tool_calls = split_tool_calls(rest)
        reply = Reply(answer, reasoning, tool_calls, finished, prompt_tokens=len(ids), reused_tokens=reused)
        self.messages += [*added, reply.as_message()]
        return reply

    def _cache_for(self, ids: Tensor, media: dict[str, Tensor], rate: float) -> tuple[NemotronHCache, int]:
        """A cache of these ids, and how many of them the snapshot had. It is the next snapshot."""
        # Let go of it first: the cache changes in place, and an error would leave it half changed.
        old, self._snapshot = self._snapshot, None
        if old is None or not old.begins(ids, media, rate):
            old = Snapshot(NemotronHCache(self.model.config), ids[:0], {}, rate)
        if len(ids) > len(old.ids):
            new_media = {key: tensor[len(old.media.get(key, ())) :] for key, tensor in media.items()}
            new_ids = ids[None, len(old.ids) :].to(self.model.device)
            self.model(new_ids, **new_media, video_pruning_rate=rate, cache=old.cache, logits_to_keep=1)
        self._snapshot = Snapshot(old.cache, ids, media, rate)
        return old.cache, len(old.ids)


def with_flag(messages: list[Any], think: bool | None) -> list[Any]:
    """The messages with reasoning switched. The template deletes flags, so only the generation prompt changes."""
    if think is None:
        return messages
    messages, flag = list(map(copy_message, messages)), "/think" if think else "/no_think"
    for message in (message for message in messages if message["role"] in ("system", "user")):
        content = message.get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        # An earlier /think has to go, because the template refuses one beside a video whatever follows.
        message["content"] = [*map(_without_think, parts), {"type": "text", "text": flag}]
    return messages


def _without_think(part: Any) -> Any:
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return {**part, "text": THINK_FLAG.sub("/no_think", part["text"])}
    return part
