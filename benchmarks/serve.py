"""`serve`: the wait for a second question on a 13-tile photograph, and decoding beside `generate`.

The client times a stream over loopback. It is a thread of the server's process, so its own work counts against the
server. A model that is smaller than the published one makes both figures worse, since the server's work is the same.
The vocabulary is the demo tokenizer's, so that every token has text to send.
"""

import argparse
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any, TypeVar

import torch

from benchmarks.common.chat_requests import chunks_of, post, question_on
from benchmarks.common.generation import Stopwatch
from benchmarks.common.inputs import QUESTION, photograph
from benchmarks.common.measure import medians
from benchmarks.common.models import add_model_arguments, nano_from_arguments, nano_processor
from nemotron_h_vl.server.engine import Engine
from nemotron_h_vl.server.running import Server, listen
from nemotron_h_vl.server.settings import Settings

ANSWER = "A red circle and a blue square. " * 4  # in place of the random model's
SECOND_QUESTION = "What colour is the square?"
STORY = [{"role": "user", "content": "Tell a story."}]

Result = TypeVar("Result")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, layers="M*-", dtype="bfloat16")
    parser.add_argument("--vision-layers", type=int, default=1, help="of the published 32; default: %(default)s")
    parser.add_argument("--only", choices=("second-question", "decoding"))
    parser.add_argument("--tokens", type=int, default=32, help="to decode in each round; default: %(default)s")
    parser.add_argument("--rounds", type=int, default=15, help="of decoding; default: %(default)s")


def run(args: argparse.Namespace) -> None:
    sizes = {
        "llm_config": {"vocab_size": len(nano_processor().tokenizer)},
        "vision_config": {"num_hidden_layers": args.vision_layers},
    }
    model, processor = nano_from_arguments(args, **sizes)
    model.generation_config.eos_token_id = None
    engine = Engine(model, processor, Settings("random"))
    if args.only != "decoding":
        with_server(engine, time_second_question)
    if args.only != "second-question":
        time_decoding(engine, args.tokens, args.rounds)


def with_server(engine: Engine, client: Callable[[str], Result]) -> Result:
    """As in the command, the model runs in the main thread."""
    with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as thread:
        server = Server(engine, listener)
        result = thread.submit(client, server.url)
        result.add_done_callback(lambda _: server.stop())
        server.run()
        return result.result()


def time_stream(url: str, messages: list[dict[str, Any]], tokens: int) -> tuple[float, float, dict[str, Any]]:
    """The seconds to the first token and to the last, and the usage."""
    body = {"messages": messages, "max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    start = time.perf_counter()
    with closing(post(url, body)) as connection:
        arrivals = [(time.perf_counter() - start, chunk) for chunk in chunks_of(connection.getresponse())]
    usage = arrivals[-1][1]["usage"]
    if usage["completion_tokens"] != tokens:
        raise RuntimeError(f"The server wrote {usage['completion_tokens']} tokens, not {tokens}.")
    return arrivals[0][0], arrivals[-2][0], usage


def time_second_question(url: str) -> None:
    first = question_on(photograph(), QUESTION)
    chats = {
        "first question": [first],
        "follow-up": [first, {"role": "assistant", "content": ANSWER}, {"role": "user", "content": SECOND_QUESTION}],
        "new conversation": [question_on(photograph(), SECOND_QUESTION)],
    }
    time_stream(url, [question_on(photograph().resize((64, 64)), QUESTION)], 2)  # to warm up
    waits = []
    for name, messages in chats.items():
        wait, _, usage = time_stream(url, messages, 1)
        waits.append(wait)
        counts = f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']} tokens cached"
        print(f"{name:<18}{wait:7.3f} s, {counts}; speed-up {waits[0] / wait:.1f}")


def time_decoding(engine: Engine, tokens: int, rounds: int) -> None:
    """The two alternate, so that a change in the machine's speed affects both."""
    model = engine.model
    ids = engine.processor.apply_chat_template(STORY, add_generation_prompt=True, tokenize=True)
    prompt = torch.tensor(ids, device=model.device)
    measured = []
    for _ in range(1 + rounds):
        stopwatch = Stopwatch(model.device)
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, streamer=stopwatch)
        direct = stopwatch.seconds_a_token(tokens)
        first, last, _ = with_server(engine, partial(time_stream, messages=STORY, tokens=tokens))
        served = (last - first) / (tokens - 1)
        measured.append([direct, served, served / direct])
    direct, served, ratio = medians(measured[1:])
    print(f"generate          {1000 * direct:7.2f} ms a token")
    print(f"server            {1000 * served:7.2f} ms a token; {ratio - 1:+.1%} in the median round")
