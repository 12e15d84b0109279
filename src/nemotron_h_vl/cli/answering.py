"""What `ask` and `chat` share: NVIDIA's decoding settings, and an answer that streams to stdout."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import TextStreamer

from nemotron_h_vl.chat.conversation import MAX_ANSWER_TOKENS, MAX_THINKING_TOKENS
from nemotron_h_vl.chat.replies import THINKING_PROMPT_END

CUT_OFF = "The answer was cut off. Raise --max-new-tokens to see the rest."


class AnswerStreamer(TextStreamer):
    """The model ends its turn with a newline, so the usual one at the end would leave a blank line."""

    at_line_start = False
    opening = ""  # the end of the prompt, printed ahead of the answer

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self.at_line_start = text.endswith("\n")
        print(text, end="\n" if stream_end and not self.at_line_start else "", flush=True)

    def put(self, value: Any) -> None:
        if self.next_tokens_are_prompt and self.opening:
            self.on_finalized_text(self.opening)
        super().put(value)  # type: ignore[no-untyped-call]


def is_thinking(processor: Any, messages: list[Any]) -> bool:
    return bool(processor.apply_chat_template(messages, add_generation_prompt=True).endswith(THINKING_PROMPT_END))


def generation_options(processor: Any, thinking: bool, max_new_tokens: int | None) -> dict[str, Any]:
    """Greedy without reasoning, and sampled with it."""
    streamer = AnswerStreamer(processor.tokenizer, skip_prompt=True, skip_special_tokens=True)
    streamer.opening = THINKING_PROMPT_END if thinking else ""
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "top_k": 0} if thinking else {"do_sample": False}
    longest = max_new_tokens or (MAX_THINKING_TOKENS if thinking else MAX_ANSWER_TOKENS)
    return {**sampling, "max_new_tokens": longest, "streamer": streamer}


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError("The GPU ran out of memory. Lower --max-num-tiles or --max-frames.") from error
