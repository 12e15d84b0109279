"""`nemotron-h-vl chat`: a line is a message or a command. Answers go to stdout, and everything else to stderr."""

import sys
import time
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from typing import cast

from nemotron_h_vl.chat.conversation import Conversation
from nemotron_h_vl.chat.media_decoder import Decoded, MediaDecoder
from nemotron_h_vl.chat.reasoning import with_flag
from nemotron_h_vl.cli.answering import is_thinking, system_messages, wants_reasoning
from nemotron_h_vl.cli.arguments import OWN_FILES, Options
from nemotron_h_vl.cli.attachments import as_parts, attach, check_paths
from nemotron_h_vl.cli.chats import list_media
from nemotron_h_vl.cli.models import LESS_INPUT, ChatModel
from nemotron_h_vl.cli.output import USER_ERRORS, report, report_error
from nemotron_h_vl.cli.pages import PageChoice
from nemotron_h_vl.cli.preflight import STDIN
from nemotron_h_vl.cli.printing import CUT_OFF, print_reply
from nemotron_h_vl.cli.saved_chats import load_chat, save_chat
from nemotron_h_vl.cli.typed_lines import file_names, is_dragged_file, quoted, read_lines
from nemotron_h_vl.cli.waiting import PromptProgress, warn_of_wait
from nemotron_h_vl.prompts.messages import Message, text_part

HELP = """Type a message, or one of:
  /attach FILE...     send images, videos or PDFs with the next message
  /detach             take them back
  /think, /no_think   switch reasoning
  /system TEXT        set the system prompt; without TEXT, remove it
  /undo               take back the last message and its answer
  /save FILE          save the conversation, for --resume
  /reset              start a new conversation
  /help, /quit        Ctrl-D also leaves, and Ctrl-C stops an answer"""


class Chat:
    def __init__(self, args: Namespace, options: Options) -> None:
        self.args = args
        self.options = options
        check_paths(args.files)
        self.chosen = ChatModel(args)
        self.processor = self.chosen.processor
        self.messages: list[Message] = []
        self.think: bool = args.think
        self.file: Path | None = args.resume  # the one that /save may replace
        if args.resume:
            self.resume(args.resume)
        if args.system is not None:
            self.set_system(args.system)
        self.attached = self.read(args.files)
        model = self.chosen.load()
        self.progress = PromptProgress(model)
        self.conversation = Conversation(model, self.processor, **options)

    def read(self, names: list[str]) -> list[Decoded]:
        if STDIN in names:
            raise ValueError("chat reads its messages from stdin, so a file cannot come from there.")
        attached = attach(names, self.processor, self.options, PageChoice(self.args))
        if self.chosen.checkpoint.device == "cpu":
            warn_of_wait(attached)
        return attached

    def handle(self, line: str) -> None:
        command, _, rest = line.partition(" ")
        rest = rest.strip()
        if command == "/attach":
            self.attached += self.read(file_names(rest))
            self.report_attached()
        elif command == "/system":
            self.set_system(rest)
            report("The system prompt is set." if rest else "There is no system prompt now.")
        elif command == "/save":
            self.save(rest)
        elif line in ("/think", "/no_think"):
            self.think = line == "/think"
            report(f"Reasoning is {'on' if self.think else 'off'}.")
        elif line == "/detach":
            self.attached = []
            report("No files are attached.")
        elif line == "/undo":
            self.undo()
        elif line == "/reset":
            self.attached = []
            self.messages = [message for message in self.messages if message["role"] == "system"]
            self.file = None
            report("This is a new conversation.")
        elif line == "/help":
            report(HELP)
        elif command.startswith("/") and command[1:].isalpha() and command != "/think":
            raise ValueError(f"{line!r} is not a command; /help lists them. Put a space first to send it as text.")
        elif is_dragged_file(line):
            self.handle(f"/attach {line}")
        else:
            self.answer(line)

    def report_attached(self) -> None:
        report(f"{len(self.attached)} file(s) will go with the next message.")

    def set_system(self, text: str) -> None:
        system = system_messages(text)
        self.messages = system + [message for message in self.messages if message["role"] != "system"]
        self.think = wants_reasoning(system, self.think)

    def undo(self) -> None:
        """The message's files are attached again, so that the question can be put in other words."""
        turns = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        if not turns:
            raise ValueError("There is no message to take back.")
        sent = [cast(Decoded, item.source) for item in list_media(self.messages[turns[-1] :])]
        self.messages = self.messages[: turns[-1]]
        self.attached = sent + self.attached
        report("The last message and its answer are gone.")
        if sent:
            self.report_attached()

    def save(self, name: str) -> None:
        path = Path(name.strip("'\"")).expanduser() if name else self.file
        if path is None:
            raise ValueError("/save needs the name of a file.")
        if not self.messages:
            raise ValueError("There is nothing to save yet.")
        if path.exists() and (self.file is None or path.resolve() != self.file.resolve()):
            raise FileExistsError(f"{path} exists, and is not this conversation's. Choose another name.")
        save_chat(path, self.messages)
        self.file = path
        report(f"Saved. To go on from here: nemotron-h-vl chat --resume {quoted(str(path))}")

    def resume(self, path: Path) -> None:
        self.messages = load_chat(path, MediaDecoder(self.processor, self.options | OWN_FILES))
        self.think = self.think or "reasoning_content" in self.messages[-1]
        report(f"Going on from the {len(self.messages)} message(s) of {path}")

    def answer(self, text: str) -> None:
        content = [*as_parts(self.attached), text_part(text)]
        message = {"role": "user", "content": content}
        think = wants_reasoning([message], self.think)  # a flag in this message outranks the switch
        thinking = is_thinking(self.processor, with_flag([*self.messages, message], think))
        self.conversation.messages = list(self.messages)
        start = time.perf_counter()
        with self.chosen.checkpoint.explaining_memory(LESS_INPUT), closing(self.progress):
            reply = print_reply(self.conversation, content, thinking, self.args)
        self.messages += [message, reply.as_message()]
        self.attached = []
        self.think = thinking
        report(f"[{reply.prompt_tokens} tokens, {reply.reused_tokens} reused; {time.perf_counter() - start:.1f} s]")
        if not reply.finished:
            report(CUT_OFF)


def run(args: Namespace, options: Options) -> None:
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
