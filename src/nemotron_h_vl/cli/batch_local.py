"""Answer the tasks of `batch` with a model in this process."""

import math
from argparse import Namespace
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from typing import cast

from nemotron_h_vl.chat.batch_replies import BatchReplier, Prompt, state_bytes
from nemotron_h_vl.chat.batching import Batcher
from nemotron_h_vl.chat.media_decoder import Decoded, MediaDecoder
from nemotron_h_vl.checkpoints.exhaustion import is_out_of_memory
from nemotron_h_vl.checkpoints.memory import free_memory
from nemotron_h_vl.cli.answering import constraint_options, generation_options, reply_fields, with_system_and_flag
from nemotron_h_vl.cli.arguments import OWN_FILES, Options
from nemotron_h_vl.cli.batch_inputs import Chat, Task
from nemotron_h_vl.cli.chats import decode_media, list_media
from nemotron_h_vl.cli.models import LESS_INPUT, ChatModel
from nemotron_h_vl.cli.output import USER_ERRORS, describe_with_flags, report
from nemotron_h_vl.cli.threads import read_ahead
from nemotron_h_vl.client.openai import JsonObject

# Of a batch, without --batch-size.
MOST_ROWS = 32
MOST_TOKENS = 32_768  # with the 12B model, their tiles take 400 MB
READ_AHEAD_BYTES = 400_000_000

Outcome = tuple[Task, JsonObject]


class LocalBackend:
    def __init__(self, args: Namespace, options: Options) -> None:
        self.args = args
        self.options = options
        self.chosen = ChatModel(args)
        self.decoder = MediaDecoder(self.chosen.processor, options | OWN_FILES)
        self.limits = self.decoder.limits
        self.hears = "audio" in self.decoder.kinds
        self.model = self.chosen.full_name
        self.weights: object = [source.stamp() for source in self.chosen.sources]
        self.batcher: Batcher[tuple[Task, Prompt]]
        if args.batch_size:
            self.batcher = Batcher(args.batch_size, math.inf)
        else:
            self.batcher = Batcher(self._rows_that_fit(), MOST_TOKENS)

    def start(self) -> None:
        settings = {thinking: generation_options(self.args, thinking) for thinking in (False, True)}
        model = self.chosen.load()
        self.replier = BatchReplier(model, self.chosen.processor, self.options, constraint_options(self.args), settings)

    def answer(self, tasks: Iterable[Task]) -> Generator[Outcome, None, None]:
        with closing(read_ahead(map(self._read, tasks), _bytes_of, READ_AHEAD_BYTES, self.batcher.most_rows)) as chats:
            for task, chat in chats:
                if isinstance(chat, str):
                    yield task, {"error": chat}
                else:
                    yield from self._add(task, chat)
        while batch := self.batcher.take(is_last=True):
            yield from self._run(batch)

    def _rows_that_fit(self) -> int:
        """A system that runs out of RAM kills the process, so the rows' states get only half of what is spare."""
        checkpoint = self.chosen.checkpoint
        spare = free_memory(checkpoint.device).size - checkpoint.footprint(checkpoint.device).total
        further_rows = max(0, spare) // 2 // max(1, state_bytes(checkpoint.config.get_text_config()))
        return min(MOST_ROWS, 1 + further_rows)

    def _read(self, task: Task) -> tuple[Task, Chat | str]:
        """In the thread that reads ahead. A string is an error."""
        try:
            chat = task.read()
            return task, chat._replace(messages=decode_media(chat.messages, self.decoder))
        except Exception as error:
            if not isinstance(error, USER_ERRORS) and not is_out_of_memory(error):
                raise
            return task, describe_with_flags(error)

    def _add(self, task: Task, chat: Chat) -> Iterator[Outcome]:
        try:
            prompt = self.replier.prepare(with_system_and_flag(chat.messages, self.args), chat.tools)
        except (*USER_ERRORS, TypeError) as error:  # a chat's JSON may hold any type anywhere
            yield task, {"error": describe_with_flags(error)}
            return
        self.batcher.add((task, prompt), prompt.length, prompt.kind)
        while batch := self.batcher.take():
            yield from self._run(batch)

    def _run(self, batch: list[tuple[Task, Prompt]]) -> Iterator[Outcome]:
        """A batch that fails is halved, until the row at fault is alone."""
        tasks = [task for task, _ in batch]
        prompts = [prompt for _, prompt in batch]
        try:
            with self.chosen.checkpoint.explaining_memory(LESS_INPUT):
                replies = self.replier.reply(prompts)
        except USER_ERRORS as error:
            failure = describe_with_flags(error)
            is_too_large = is_out_of_memory(error)
        else:
            has_schema = self.args.response_format is not None
            yield from zip(tasks, (reply_fields(reply, has_schema) for reply in replies), strict=True)
            return

        # Only here has the error let go of the failed call's tensors.
        if is_too_large:
            self.replier.model.release_cuda_graph()
        half = (len(batch) + 1) // 2
        if len(batch) == 1:
            yield tasks[0], {"error": failure}
        elif is_too_large:
            report(f"The memory ran out with {len(batch)} rows at once. Going on with {half} of that size.")
            self.batcher.most_tokens = half * max(prompt.length for prompt in prompts)
            for task, prompt in batch:
                self.batcher.add((task, prompt), prompt.length, prompt.kind)
        else:
            yield from self._run(batch[:half])
            yield from self._run(batch[half:])


def _bytes_of(read: tuple[Task, Chat | str]) -> int:
    _, chat = read
    if isinstance(chat, str):
        return 0
    return sum(cast(Decoded, item.source).nbytes for item in list_media(chat.messages))
