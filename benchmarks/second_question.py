"""The wait for the first token of a second question on a 13-tile photograph, with the last turn's cache and without.

Both waits include the processor.
"""

import argparse

from benchmarks.common.generation import Stopwatch
from benchmarks.common.inputs import QUESTION, photograph
from benchmarks.common.measure import medians
from benchmarks.common.models import add_model_arguments, nano_from_arguments
from nemotron_h_vl import Conversation

ANSWER = "A red circle and a blue square. " * 4  # in place of the random model's, whose tokens have no text
GPU_REPEATS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> None:
    model, processor = nano_from_arguments(args)
    # On a GPU the first run compiles kernels, and is left out of the medians.
    runs = 1 + GPU_REPEATS if args.device.type == "cuda" else 1
    rounds = []
    for _ in range(runs):
        chat = Conversation(model, processor)
        chat.ask(QUESTION, images=photograph(), max_new_tokens=1)
        chat.messages[-1]["content"] = ANSWER
        # A new part, since the conversation's own keeps its tiles.
        content = [{"type": "image", "image": photograph()}, {"type": "text", "text": QUESTION}]
        fresh_chat = Conversation(model, processor, [{"role": "user", "content": content}, chat.messages[-1]])
        cached_wait, cached_positions = ask_again(chat)
        fresh_wait, fresh_positions = ask_again(fresh_chat)
        rounds.append([cached_wait, fresh_wait])

    cached_wait, fresh_wait = medians(rounds[-GPU_REPEATS:])
    print(f"second question  {cached_wait:.3f} s, for {cached_positions} positions")
    print(f"fresh run        {fresh_wait:.3f} s, for {fresh_positions} positions")
    print(f"speed-up         {fresh_wait / cached_wait:.1f}")


def ask_again(chat: Conversation) -> tuple[float, int]:
    """The seconds to the first token, and the positions computed."""
    stopwatch = Stopwatch(chat.model.device)
    reply = chat.ask("What colour is the square?", max_new_tokens=1, streamer=stopwatch)
    return stopwatch.times[0], reply.prompt_tokens - reply.reused_tokens
