"""Reply to several chats in one call of `generate`."""

import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import BatchFeature, LogitsProcessorList, PreTrainedConfig

from nemotron_h_vl.chat.constraints import Constraints
from nemotron_h_vl.chat.media_decoder import MediaDecoder
from nemotron_h_vl.chat.replies import THINKING_PROMPT_END, Reply
from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.prompts.messages import GivenMessage

Tools = Sequence[dict[str, Any]] | None


class Prompt(NamedTuple):
    messages: Sequence[GivenMessage]
    tools: Tools
    length: int
    thinking: bool

    @property
    def kind(self) -> Hashable:
        """What the rows of a batch have to share."""
        return self.thinking, json.dumps(self.tools)


class BatchReplier:
    """`options` are the processor's and `rules` those of `Constraints`. `settings[thinking]` go to `generate`."""

    def __init__(
        self,
        model: MultimodalModel,
        processor: MultimodalProcessor,
        options: Mapping[str, Any],
        rules: Mapping[str, Any],
        settings: Mapping[bool, Mapping[str, Any]],
    ) -> None:
        self.model = model
        self.processor = processor
        self.options = options
        self.rules = {**rules, "tool_call_format": processor.tool_call_format}
        self.settings = settings
        self.limits = MediaDecoder(processor, options).limits
        self.stop_ids = torch.as_tensor(model.generation_config.eos_token_id or []).flatten().tolist()

    def prepare(self, messages: Sequence[GivenMessage], tools: Tools) -> Prompt:
        """Raises what the processor would for this chat. Its media are `Decoded`."""
        ids = self._encode([messages], tools, _skip_pixels=True)["input_ids"][0]
        ending = str(self.processor.tokenizer.decode(ids[-len(THINKING_PROMPT_END) :]))  # no token is empty
        return Prompt(messages, tools, len(ids), ending.endswith(THINKING_PROMPT_END))

    def reply(self, prompts: Sequence[Prompt]) -> list[Reply]:
        """The prompts are of one kind."""
        tools = prompts[0].tools
        thinking = prompts[0].thinking
        chats = [prompt.messages for prompt in prompts]
        # These limits are for one row.
        room = {name: getattr(self.limits, name) * len(prompts) for name in ("max_total_tiles", "max_audio_seconds")}
        inputs = self._encode(chats, tools, return_tensors="pt", padding_side="left", **room)
        length = inputs["input_ids"].shape[1]

        choice = "auto" if tools else "none"
        tokenizer = self.processor.tokenizer
        constraints = Constraints(tokenizer, self.stop_ids, tools=tools, tool_choice=choice, **self.rules)
        processors = LogitsProcessorList(constraints.logits_processors(length, [thinking] * len(prompts)))
        fixed = {"use_cache": True, "return_dict_in_generate": False, "logits_processor": processors}
        sequences = self.model.generate(**inputs.to(self.model.device), **self.settings[thinking], **fixed)
        rows = zip(prompts, sequences[:, length:].tolist(), strict=True)
        return [constraints.read_reply(tokens, thinking, prompt.length) for prompt, tokens in rows]

    def _encode(self, chats: Sequence[Sequence[GivenMessage]], tools: Tools, **more: Any) -> BatchFeature:
        options = {**self.options, **more}
        inputs: BatchFeature = self.processor.apply_chat_template(
            chats, tools=tools, add_generation_prompt=True, tokenize=True, return_dict=True, **options
        )
        return inputs


def state_bytes(config: PreTrainedConfig) -> int:
    """Of one row's recurrent states, which are most of its cache: 147 MB with the 12B model."""
    per_layer = config.mamba_num_heads * config.mamba_head_dim * config.ssm_state_size * torch.float32.itemsize
    return int(config.hybrid_override_pattern.count("M") * per_layer)
