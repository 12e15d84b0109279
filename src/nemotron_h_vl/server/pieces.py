"""What the model's thread tells the client's while it answers."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from nemotron_h_vl.chat.replies import Reply
from nemotron_h_vl.chat.streaming import Delta


@dataclass
class Piece:
    """The next part of one choice."""

    choice: int
    delta: Delta = field(default_factory=Delta)
    tokens: list[int] = field(default_factory=list)  # since the last piece; their text may come later
    logprobs: list[dict[str, Any]] = field(default_factory=list)
    prompt_ids: list[int] | None = None  # in a choice's first piece
    reply: Reply | None = None  # in its last


class Listener(Protocol):
    def send(self, piece: Piece) -> None: ...

    def check(self) -> None:
        """Raises if the answer is no longer wanted."""
