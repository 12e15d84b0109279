"""Pass a reply on as it is written, with reasoning and answer apart."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tokenizers.decoders import DecodeStream
from torch import Tensor
from transformers.generation.streamers import BaseStreamer

from nemotron_h_vl.chat.constraints import Constraints
from nemotron_h_vl.chat.replies import THINKING_END, Reply, begun_tag, partition_at_first


class Delta(NamedTuple):
    """Text to add to a reply. One of the two is empty."""

    reasoning: str = ""
    answer: str = ""


class StopStringFound(Exception):
    """Ends `generate` at once. A stopping criterion would be a step or two behind a streamer."""


class Section:
    """Text up to the first tag, and stripped. So white space, and what may be a tag's start, wait for what follows."""

    def __init__(self, tags: Sequence[str]) -> None:
        self.tags = tags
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
        certain, tag, after = partition_at_first(self.waiting, self.tags)
        if tag:
            self.after_tag = after
        else:
            begun = [begun_tag(certain, tag) for tag in self.tags]
            certain = certain.removesuffix(max(begun, key=len, default=""))
        certain = certain.rstrip()
        self.waiting = self.waiting[len(certain) :]
        self.released += len(certain)
        return certain


class ReplyStreamer(BaseStreamer):
    """A streamer for `generate`. After `finish`, the deltas add up to the reply's `reasoning` and `answer`.

    `streamer` is the caller's own, which gets each token ahead of its text.
    """

    def __init__(
        self,
        constraints: Constraints,
        thinking: bool,
        on_delta: Callable[[Delta], object] | None,
        streamer: BaseStreamer | None = None,
    ) -> None:
        self.constraints = constraints
        self.thinking = thinking
        self.on_delta = on_delta
        self.streamer = streamer
        self.tokens: list[int] = []
        self.decoder = DecodeStream(skip_special_tokens=False)  # it waits for all the bytes of a character
        self.reasoning = Section([THINKING_END])
        self.before_stop = Section(constraints.stop)
        self.answer = Section([constraints.calls.start] if constraints.may_call else [])
        self.has_seen_prompt = False

    def put(self, value: Tensor) -> None:
        if self.streamer is not None:
            self.streamer.put(value)
        if not self.has_seen_prompt:
            self.has_seen_prompt = True
            return
        for token in value.flatten().tolist():
            self.tokens.append(token)
            if token in self.constraints.stop_ids:
                break
            self._add(self.decoder.step(self.constraints.tokenizer.backend_tokenizer, token) or "")
            if self.before_stop.after_tag is not None:
                self.end()
                raise StopStringFound

    def end(self) -> None:
        """What is still waiting is known only once the reply has been read."""
        if self.streamer is not None:
            self.streamer.end()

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
        self._send(Delta(answer=self.answer.add(self.before_stop.add(text))))

    def _send(self, delta: Delta) -> None:
        if self.on_delta is not None and (delta.reasoning or delta.answer):
            self.on_delta(delta)
