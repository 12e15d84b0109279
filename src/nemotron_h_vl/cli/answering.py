"""What `ask`, `chat` and `batch` share: the decoding settings that the flags choose, and a reply as JSON."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any, cast

from nemotron_h_vl.chat.conversation import default_length
from nemotron_h_vl.chat.reasoning import THINK_FLAG, has_flag, with_flag
from nemotron_h_vl.chat.replies import THINKING_PROMPT_END, Reply
from nemotron_h_vl.client.openai import JsonObject
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.prompts.messages import GivenMessage, Message, content_parts

# NVIDIA evaluates the model greedily without reasoning, and with these settings with it.
REASONING_TEMPERATURE = 0.6
TOP_P = 0.95


def system_messages(text: str | None) -> list[Message]:
    return [{"role": "system", "content": text}] if text else []


def wants_reasoning(messages: Sequence[Message], default: bool) -> bool:
    """As in the template, the last text with /think or /no_think decides."""
    think = default
    for message in messages:
        if message["role"] in ("system", "user"):
            for part in content_parts(message):
                if part["type"] == "text" and has_flag(part["text"]):
                    think = THINK_FLAG.search(part["text"]) is not None
    return think


def with_system_and_flag(messages: list[Message], args: Namespace) -> list[Message]:
    """A chat's own system message outranks --system, and a flag in its text outranks --think."""
    if messages[0]["role"] != "system":
        messages = system_messages(args.system) + messages
    return cast(list[Message], with_flag(messages, wants_reasoning(messages, args.think)))


def is_thinking(processor: MultimodalProcessor, messages: Sequence[GivenMessage]) -> bool:
    prompt: str = processor.apply_chat_template(messages, add_generation_prompt=True)
    return prompt.endswith(THINKING_PROMPT_END)


def temperature_of(args: Namespace, thinking: bool) -> float:
    default = REASONING_TEMPERATURE if thinking else 0
    return default if args.temperature is None else float(args.temperature)


def length_of(args: Namespace, thinking: bool) -> int:
    return args.max_new_tokens or default_length(thinking, args.thinking_budget)


def generation_options(args: Namespace, thinking: bool) -> dict[str, Any]:
    options = {"max_new_tokens": length_of(args, thinking), "video_pruning_rate": args.video_pruning_rate}
    temperature = temperature_of(args, thinking)
    if not temperature:
        return options | {"do_sample": False}
    return options | {"do_sample": True, "temperature": temperature, "top_p": TOP_P, "top_k": 0}


def constraint_options(args: Namespace) -> dict[str, Any]:
    return {"response_format": args.response_format, "thinking_budget": args.thinking_budget}


def reply_fields(reply: Reply, has_schema: bool) -> JsonObject:
    """A field that does not apply is left out."""
    fields: JsonObject = {"answer": reply.answer}
    if reply.reasoning is not None:
        fields["reasoning"] = reply.reasoning
    if reply.tool_calls:
        fields["tool_calls"] = reply.tool_calls
    elif has_schema and reply.finished:
        fields["parsed"] = reply.parsed
    fields["finished"] = reply.finished
    fields["prompt_tokens"] = reply.prompt_tokens
    fields["completion_tokens"] = reply.completion_tokens
    return fields
