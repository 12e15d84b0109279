"""`nemotron-h-vl chat`: a line is a message or a command. Answers go to stdout, and everything else to stderr."""

# Not pathlib, which raises on a name that is as long as a data URL.
# ruff: noqa: PTH110, PTH111, PTH113, PTH207

import glob
import os
import shlex
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any

from nemotron_h_vl.chat.conversation import Conversation
from nemotron_h_vl.chat.reasoning import has_flag, with_flag
from nemotron_h_vl.checkpoints.loading import NanoCheckpoint
from nemotron_h_vl.cli.answering import CUT_OFF, explain_out_of_memory, generation_options, is_thinking
from nemotron_h_vl.cli.attachments import attach
from nemotron_h_vl.cli.output import USER_ERRORS, report, report_error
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
        self.attached = [attach(file, options) for file in args.files]
        checkpoint = NanoCheckpoint(args.model)
        checkpoint.check_memory()
        processor = checkpoint.load_processor()
        model = checkpoint.load_model()
        self.conversation = Conversation(model, processor, think=args.think or None, **options)

    def handle(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        if command == "/attach":
            self.attached += [attach(file, self.options) for file in _file_names(rest.strip())]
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
        elif _is_dragged_file(line):
            self.handle(f"/attach {line}")
        else:
            self.answer(line)

    def answer(self, text: str) -> None:
        conversation = self.conversation
        content = [*self.attached, text_part(text)]
        think = None if has_flag(text) else conversation.think  # a flag in this message outranks the switch
        messages = with_flag([*conversation.messages, {"role": "user", "content": content}], think)
        thinking = is_thinking(conversation.processor, messages)
        settings = generation_options(conversation.processor, thinking, self.args.max_new_tokens)
        start = time.perf_counter()
        with explain_out_of_memory():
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
    for line in _lines(interactive):
        try:
            chat.handle(line)
        except (*USER_ERRORS, KeyboardInterrupt) as error:
            if not interactive or isinstance(error, BrokenPipeError):
                raise
            if isinstance(error, KeyboardInterrupt):
                report("\nStopped. That message is not part of the conversation.")
            else:
                report_error(error)


def _lines(interactive: bool) -> Iterator[str]:
    if interactive:
        with suppress(ImportError):
            import_module("readline")  # gives `input` editing and a history
    while True:
        try:
            line = input("> " if interactive else "").removeprefix("\ufeff").rstrip()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not interactive:
                raise
            report("\n/quit or Ctrl-D leaves.")
            continue
        if line in ("/quit", "/exit"):
            return
        if line:
            yield line


def _is_dragged_file(line: str) -> bool:
    """A terminal writes the full path of a file that is dragged into it, and may quote it."""
    if not line.startswith(("/", "'/", '"/', "~/")):
        return False
    path = os.path.expanduser(line.strip("'\""))
    return os.path.isfile(path)


def _file_names(text: str) -> list[str]:
    """One name as it stands, or several with a shell's quoting and wildcards."""
    if not text:
        raise ValueError("/attach needs the name of a file.")
    words = [text] if os.path.exists(os.path.expanduser(text)) else shlex.split(text)
    names = []
    for word in words:
        name = os.path.expanduser(word)
        matches = [name] if os.path.exists(name) else sorted(glob.glob(name))
        names += matches or [name]  # a name that matches nothing is reported when it is opened
    return names
