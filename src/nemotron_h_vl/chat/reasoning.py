"""Switch reasoning on or off with the flags that the chat template reads."""

import re
from collections.abc import Mapping, Sequence

from nemotron_h_vl.prompts.messages import GivenMessage, Part, content_parts, copy_message, text_part

AS_A_WORD = r"(?<!\S){}(?=[.,;:!?]*(?!\S))"  # the template's rule
THINK_FLAG = re.compile(AS_A_WORD.format("/think"))
ANY_FLAG = re.compile(AS_A_WORD.format("/(?:no_)?think"))


def has_flag(text: str) -> bool:
    return ANY_FLAG.search(text) is not None


def with_flag(messages: Sequence[GivenMessage], think: bool | None) -> Sequence[GivenMessage]:
    """The messages with reasoning switched. The template deletes flags, so only the generation prompt changes."""
    if think is None:
        return messages
    flag = "/think" if think else "/no_think"
    copies = [copy_message(message) for message in messages]
    for message in copies:
        if message["role"] in ("system", "user"):
            # An earlier /think has to go, because the template refuses one beside a video whatever follows.
            parts = [_without_think(part) for part in content_parts(message)]
            message["content"] = [*parts, text_part(flag)]
    return copies


def _without_think(part: Part) -> Part:
    if isinstance(part, Mapping) and isinstance(part.get("text"), str):
        return {**part, "text": THINK_FLAG.sub("/no_think", part["text"])}
    return part
