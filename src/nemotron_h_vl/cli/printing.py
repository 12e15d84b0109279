"""Put a message to a conversation, and print the reply to stdout as it is written."""

import json
from argparse import Namespace
from collections.abc import Sequence

from nemotron_h_vl.chat.conversation import Conversation
from nemotron_h_vl.chat.replies import THINKING_PROMPT_END, Reply
from nemotron_h_vl.chat.streaming import Delta
from nemotron_h_vl.chat.thinking_budget import CLOSING
from nemotron_h_vl.cli.answering import constraint_options, generation_options, reply_fields
from nemotron_h_vl.prompts.messages import Part

CUT_OFF = "The answer was cut off. Raise --max-new-tokens to see the rest."


class TextPrinter:
    """The reasoning between its tags, and then the answer."""

    def __init__(self, shows_reasoning: bool) -> None:
        self.shows_reasoning = shows_reasoning
        self.is_in_reasoning = False

    def add(self, delta: Delta) -> None:
        if delta.reasoning and self.shows_reasoning:
            opening = "" if self.is_in_reasoning else THINKING_PROMPT_END
            print(opening + delta.reasoning, end="", flush=True)
            self.is_in_reasoning = True
        elif delta.answer:
            closing = CLOSING if self.is_in_reasoning else ""
            print(closing + delta.answer, end="", flush=True)
            self.is_in_reasoning = False

    def finish(self, reply: Reply) -> None:
        print(CLOSING.rstrip() if self.is_in_reasoning and reply.finished else "", flush=True)


def print_reply(conversation: Conversation, content: Sequence[Part], thinking: bool, args: Namespace) -> Reply:
    options = generation_options(args, thinking) | constraint_options(args)
    options |= {"think": thinking, "tool_choice": "none"}  # with no tools, whatever looks like a call is text
    if args.json:
        reply = conversation.ask(content, **options)
        fields = reply_fields(reply, has_schema=args.response_format is not None)
        if args.hide_reasoning:
            fields.pop("reasoning", None)
        print(json.dumps(fields), flush=True)
        return reply
    printer = TextPrinter(shows_reasoning=not args.hide_reasoning)
    reply = conversation.ask(content, on_delta=printer.add, **options)
    printer.finish(reply)
    return reply
