"""`nemotron-h-vl chat`: a line is a message or a command. Answers go to stdout, and everything else to stderr."""

import sys
import time
from argparse import Namespace
from contextlib import closing
from typing import Any

from nemotron_h_vl.chat.conversation import Conversation
from nemotron_h_vl.chat.media_decoder import Decoded
from nemotron_h_vl.chat.reasoning import has_flag, with_flag
from nemotron_h_vl.cli.answering import CUT_OFF, generation_options, is_thinking
from nemotron_h_vl.cli.attachments import as_parts, attach, check_paths
from nemotron_h_vl.cli.models import LESS_INPUT, open_nano
from nemotron_h_vl.cli.output import USER_ERRORS, report, report_error
from nemotron_h_vl.cli.typed_lines import file_names, is_dragged_file, read_lines
from nemotron_h_vl.cli.waiting import PromptProgress, warn_of_wait
from nemotron_h_vl.prompts.messages import text_part

HELP = """Type a message, or one of:
  /attach FILE...     send images or videos with the next message
  /detach             take them back
  /think, /no_think   switch reasoning
  /reset              start a new conversation
  /help, /quit        Ctrl-D also leaves, and Ctrl-C stops an answer"""


class Chat:
    def __init__(self, args: Namespace, options: dict[str, Any]) -> None:
        self.args = args
        self.options = options
        check_paths(args.files)
        self.checkpoint = open_nano(args)
        self.processor = self.checkpoint.load_processor()
        self.attached = self.read(args.files)
        model = self.checkpoint.load_model()
        self.progress = PromptProgress(model)
        self.conversation = Conversation(model, self.processor, think=args.think or None, **options)

    def read(self, names: list[str]) -> list[Decoded]:
        attached = attach(names, self.processor, self.options)
        if self.checkpoint.device == "cpu":
            warn_of_wait(attached)
        return attached

    def handle(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if command == "/attach":
            self.attached += self.read(file_names(rest.strip()))
            report(f"{len(self.attached)} file(s) will go with the next message.")
        elif line in ("/think", "/no_think"):
            self.conversation.think = line == "/think"
            report(f"Reasoning is {'on' if self.conversation.think else 'off'}.")
        elif line == "/detach":
            self.attached = []
            report("No files are attached.")
        elif line == "/reset":
            self.attached = []
            self.conversation.messages = []
            report("This is a new conversation.")
        elif line == "/help":
            report(HELP)
        elif command.startswith("/") and command[1:].isalpha() and command != "/think":
            raise ValueError(f"{line!r} is not a command; /help lists them. Put a space first to send it as text.")
        elif is_dragged_file(line):
            self.handle(f"/attach {line}")
        else:
            self.answer(line)

    def answer(self, text: str) -> None:
        conversation = self.conversation
        content = [*as_parts(self.attached), text_part(text)]
        think = None if has_flag(text) else conversation.think  # a flag in this message outranks the switch
        messages = with_flag([*conversation.messages, {"role": "user", "content": content}], think)
        thinking = is_thinking(conversation.processor, messages)
        settings = generation_options(conversation.processor, thinking, self.args.max_new_tokens)
        start = time.perf_counter()
        with self.checkpoint.explaining_memory(LESS_INPUT), closing(self.progress):
            reply = conversation.ask(
                content, think=thinking, video_pruning_rate=self.args.video_pruning_rate, **settings
            )
        self.attached = []
        conversation.think = thinking
        report(f"[{reply.prompt_tokens} tokens, {reply.reused_tokens} reused; {time.perf_counter() - start:.1f} s]")
        if not reply.finished:
            report(CUT_OFF)


def run(args: Namespace, options: dict[str, Any]) -> None:
    """At a terminal a mistake costs nothing. In a script it ends the run, since later lines may depend on it."""
    chat = Chat(args, options)
    interactive = sys.stdin.isatty()
    if interactive:
        report(HELP)
    for line in read_lines(interactive):
        try:
            chat.handle(line)
        except (*USER_ERRORS, KeyboardInterrupt) as error:
            if not interactive or isinstance(error, BrokenPipeError):
                raise
            if isinstance(error, KeyboardInterrupt):
                report("\nStopped. That message is not part of the conversation.")
            else:
                report_error(error)
