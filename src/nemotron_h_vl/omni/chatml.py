"""Run the checkpoint's own template, which writes ChatML and knows nothing of training or of OpenAI's forms."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from transformers import PreTrainedTokenizerBase

from nemotron_h_vl.hf.processors import template_variables
from nemotron_h_vl.prompts.chat_templates import TemplateCall
from nemotron_h_vl.prompts.control_tokens import ANSWER, ControlTokens, break_at_answers
from nemotron_h_vl.prompts.messages import Chat, Message

TURN_START = "<|im_start|>"
TURN_END = "<|im_end|>"
# The opening, as a generation prompt writes it, and the answer. A control token in a message is escaped by then.
ASSISTANT_TURN = re.compile(r"(<\|im_start\|>assistant\n(?:<think></think>|<think>\n)?)(.*?<\|im_end\|>)", re.DOTALL)

# For `tokenizer.parse_response`. TRL and `transformers serve` find tool calls with it.
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": f"{TURN_START}assistant\n",
    "fields": {
        "reasoning_content": {"open_pattern": r"\A<think>", "close": ["</think>", TURN_END]},
        "tool_calls": {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>(?=.*?</tool_call>)",
            "close": "</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
                "value_parser": {"name": "json", "args": {"allow_non_json": True}},
            },
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": TURN_END, "repeats": True, "join": ""},
    },
}


@dataclass(frozen=True)
class ChatMLCall(TemplateCall):
    """Finds the answers in what the template wrote, unless the template marks them itself."""

    for_training: bool = False

    @classmethod
    def of(cls, template: str, variables: Mapping[str, Any], **arguments: Any) -> Self:
        """For training, every answer keeps its reasoning."""
        known = template_variables(template)
        for_training = False
        variables = dict(variables)
        if "for_training" not in known:
            for_training = bool(variables.pop("for_training", False))
        if for_training and "truncate_history_thinking" in known:
            variables.setdefault("truncate_history_thinking", False)
        return cls(template=template, variables=variables, for_training=for_training, **arguments)

    @property
    def marks_answers(self) -> bool:
        return super().marks_answers or TURN_START in self.template

    def render(
        self, chats: Sequence[Chat], tokenizer: PreTrainedTokenizerBase, escaped: ControlTokens | None
    ) -> list[str]:
        plain = []
        for chat in chats:
            messages = [_plain_message(message, index) for index, message in enumerate(chat.messages)]
            plain.append(chat._replace(messages=messages))
        return super().render(plain, tokenizer, escaped)

    def finish(self, prompts: list[str], escaped: ControlTokens | None) -> list[str]:
        prompts = super().finish(prompts, escaped)
        if self.assistant_masks and not super().marks_answers:
            prompts = [ASSISTANT_TURN.sub(rf"\g<1>{ANSWER}\g<2>{ANSWER}", prompt) for prompt in prompts]
        return [break_at_answers(prompt) for prompt in prompts] if self.for_training else prompts


def _plain_message(message: Message, index: int) -> Message:
    """In the forms that any such template reads: only a user's content is a list, and arguments are a dict."""
    plain = dict(message)
    role = message["role"]
    content = message.get("content")
    if role != "user" and _is_text_parts(content):
        plain["content"] = "".join(part["text"] for part in message["content"])
    elif role == "system" and index and isinstance(content, list):
        raise ValueError("A system message that is not the first takes only text. Put its media in a user message.")
    elif role == "tool" and not isinstance(content, str):
        plain["content"] = json.dumps(content, ensure_ascii=False)
    elif content is None:
        plain["content"] = ""
    reasoning = message.get("reasoning_content") or message.get("reasoning") or message.get("thinking")
    if reasoning:
        plain["reasoning_content"] = reasoning
    if message.get("tool_calls"):
        plain["tool_calls"] = [_plain_call(call) for call in message["tool_calls"]]
    return plain


def _is_text_parts(content: object) -> bool:
    if not isinstance(content, list | tuple):
        return False
    return all(isinstance(part, Mapping) and part.get("type") == "text" and "text" in part for part in content)


def _plain_call(call: Mapping[str, Any]) -> dict[str, Any]:
    function = call.get("function") or call
    written = function.get("arguments") or {}
    try:
        arguments = json.loads(written) if isinstance(written, str) else written
    except ValueError:
        arguments = None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"The arguments of a tool call are a dict or its JSON, not {written!r:.100}.")
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
