"""What `ask` and `chat` share: NVIDIA's decoding settings, and an answer that streams to stdout."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers import TextStreamer

from nemotron_h_vl.chat.conversation import MAX_ANSWER_TOKENS, MAX_THINKING_TOKENS
from nemotron_h_vl.chat.replies import THINKING_PROMPT_END
from nemotron_h_vl.nano.processing_nemotron_h_vl import NemotronNanoVLV2Processor
from nemotron_h_vl.prompts.messages import GivenMessage

CUT_OFF = "The answer was cut off. Raise --max-new-tokens to see the rest."
WITH_REASONING = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 0}
WITHOUT_REASONING = {"do_sample": False}


class AnswerStreamer(TextStreamer):
    """The model ends its turn with a newline, so the usual one at the end would leave a blank line."""

    at_line_start = False
    opening = ""  # the end of the prompt, printed ahead of the answer

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self.at_line_start = text.endswith("\n")
        if stream_end and not self.at_line_start:
            text += "\n"
        print(text, end="", flush=True)

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt and self.opening:
            self.on_finalized_text(self.opening)
        super().put(value)  # type: ignore[no-untyped-call]


def is_thinking(processor: NemotronNanoVLV2Processor, messages: Sequence[GivenMessage]) -> bool:
    prompt: str = processor.apply_chat_template(messages, add_generation_prompt=True)
    return prompt.endswith(THINKING_PROMPT_END)


def generation_options(
    processor: NemotronNanoVLV2Processor, thinking: bool, max_new_tokens: int | None
) -> dict[str, Any]:
    """Greedy without reasoning, and sampled with it."""
    streamer = AnswerStreamer(processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
    if thinking:
        streamer.opening = THINKING_PROMPT_END
        return {**WITH_REASONING, "max_new_tokens": max_new_tokens or MAX_THINKING_TOKENS, "streamer": streamer}
    return {**WITHOUT_REASONING, "max_new_tokens": max_new_tokens or MAX_ANSWER_TOKENS, "streamer": streamer}
