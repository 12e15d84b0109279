"""Pass a reply on as it is written, with reasoning and answer apart."""

from collections.abc import Callable
from typing import NamedTuple

from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from nemotron_h_vl.chat.constraints import Constraints
from nemotron_h_vl.chat.replies import THINKING_END, TOOL_CALLS_START, Reply, begun_tag


class Delta(NamedTuple):
    """Text to add to a reply. One of the two is empty."""

    reasoning: str = ""
    answer: str = ""


class Section:
    """Text up to a tag, and stripped. So white space, and what may be the tag's start, wait for what follows."""

    def __init__(self, tag: str | None) -> None:
        self.tag = tag
        self.released = 0  # characters
        self.waiting = ""
        self.after_tag: str | None = None

    def add(self, text: str) -> str:
        """Returns the text that is now certain."""
        if self.after_tag is not None:
            return ""
        self.waiting += text
        if not self.released:
            self.waiting = self.waiting.lstrip()
        certain = self.waiting
        if self.tag is not None:
            certain, tag, after = self.waiting.partition(self.tag)
            if tag:
                self.after_tag = after
            else:
                certain = certain.removesuffix(begun_tag(certain, self.tag))
        certain = certain.rstrip()
        self.waiting = self.waiting[len(certain) :]
        self.released += len(certain)
        return certain


class ReplyStreamer(BaseStreamer):
    """A streamer for `generate`. After `finish`, the deltas add up to the reply's `reasoning` and `answer`."""

    def __init__(self, constraints: Constraints, thinking: bool, on_delta: Callable[[Delta], object]) -> None:
        self.constraints = constraints
        self.thinking = thinking
        self.on_delta = on_delta
        self.decoder = DecodeStream(skip_special_tokens=False)  # it waits for all the bytes of a character
        self.reasoning = Section(THINKING_END)
        self.answer = Section(TOOL_CALLS_START if constraints.may_call else None)
        self.has_seen_prompt = False

    def put(self, value: Tensor) -> None:
        if not self.has_seen_prompt:
            self.has_seen_prompt = True
            return
        for token in value.flatten().tolist():
            if token in self.constraints.stop_ids:
                break
            self._add(self.decoder.step(self.constraints.tokenizer.backend_tokenizer, token) or "")

    def end(self) -> None:
        """What is still waiting is known only once the reply has been read."""

    def finish(self, reply: Reply) -> None:
        self._send(Delta(reasoning=(reply.reasoning or "")[self.reasoning.released :]))
        self._send(Delta(answer=reply.answer[self.answer.released :]))

    def _add(self, text: str) -> None:
        if self.thinking:
            self._send(Delta(reasoning=self.reasoning.add(text)))
            if self.reasoning.after_tag is None:
                return
            self.thinking = False
            text = self.reasoning.after_tag
        self._send(Delta(answer=self.answer.add(text)))

    def _send(self, delta: Delta) -> None:
        if delta.reasoning or delta.answer:
            self.on_delta(delta)
