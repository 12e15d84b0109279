"""Mixed requests from several clients to a process of `serve` on the demo model, some malformed and some cut off.

Every answer is compared with that of `generate` without a cache. The exit status is 1 if any request goes wrong, or if
the server's memory grows by more than 2% after the first two fifths, by when its caches are full.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import psutil
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.common.chat_requests import chunks_of, post, question_on
from nemotron_h_vl import demo, register
from nemotron_h_vl.demo.scenes import make_examples

SCENES = 50  # their caches are more than the server keeps
STAGES = 5
MAX_GROWTH = 0.02
MAX_TOKENS = 40
MAX_BODY_BYTES = 200_000
PROGRAM = "import sys; from nemotron_h_vl.cli.main import main; sys.exit(main())"
SCHEMA = {"type": "array", "items": {"enum": ["Red", "Blue"]}, "minItems": 1, "maxItems": 1}


class Case(NamedTuple):
    messages: list[dict[str, Any]]
    answer: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--requests", type=int, default=500, help="default: %(default)s")
    parser.add_argument("--clients", type=int, default=8, help="default: %(default)s")


def run(args: argparse.Namespace) -> int:
    cases = make_cases()
    outcomes: Counter[tuple[str, bool]] = Counter()
    sizes = []
    with running_server(args.clients) as (process, url), ThreadPoolExecutor(args.clients) as clients:
        start = time.perf_counter()
        for stage in range(STAGES):
            seeds = range(stage * args.requests // STAGES, (stage + 1) * args.requests // STAGES)
            outcomes.update(clients.map(partial(make_request, url, cases), seeds))
            sizes.append(process.memory_info().rss)
            print(
                f"{seeds.stop:>6} requests  {sizes[-1] / 1e6:.0f} MB  {time.perf_counter() - start:.0f} s", flush=True
            )
    for (kind, is_right), number in sorted(outcomes.items()):
        print(f"{number:>6} {kind}: {'right' if is_right else 'WRONG'}")
    growth = sizes[-1] / sizes[1] - 1
    print(f"Memory after the first two fifths: {growth:+.1%}")
    return int(growth > MAX_GROWTH or not all(is_right for _, is_right in outcomes))


def make_cases() -> list[Case]:
    """For each scene: a question, its follow-up, and another question with reasoning."""
    register()
    processor = AutoProcessor.from_pretrained(demo.CHECKPOINT)
    model = AutoModelForImageTextToText.from_pretrained(demo.CHECKPOINT)

    def answered(*messages: dict[str, Any]) -> Case:
        options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(messages, add_generation_prompt=True, **options)
        tokens = model.generate(**inputs, max_new_tokens=MAX_TOKENS, use_cache=False)[0, inputs.input_ids.shape[1] :]
        text = processor.decode(tokens, skip_special_tokens=True)
        return Case(list(messages), text.rpartition("</think>")[2].strip())

    cases = []
    for seed in range(SCENES):
        one, two = make_examples(Random(seed), 2)
        first = answered(question_on(one.image, one.question))
        reply = {"role": "assistant", "content": first.answer}
        cases += [first, answered(*first.messages, reply, {"role": "user", "content": two.question})]
        cases.append(answered(question_on(one.image, f"{two.question} /think")))
    return cases


@contextmanager
def running_server(clients: int) -> Iterator[tuple[psutil.Process, str]]:
    flags = ["--model=demo", "--device=cpu", "--port=0", f"--max-queue={2 * clients}"]
    command = [sys.executable, "-c", PROGRAM, "serve", *flags, f"--max-body-bytes={MAX_BODY_BYTES}"]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:
            try:
                yield psutil.Process(process.pid), wait_for_url(process, log)
            finally:
                process.terminate()
        if "Traceback" in log.read_text():
            raise RuntimeError(f"The server's log has an error:\n{log.read_text()}")


def wait_for_url(process: subprocess.Popen[bytes], log: Path) -> str:
    while process.poll() is None:
        found = re.search(r"Serving demo at (\S+), with", log.read_text())
        if found:
            return found[1]
        time.sleep(0.1)
    raise RuntimeError(f"The server did not start:\n{log.read_text()}")


def make_request(url: str, cases: list[Case], seed: int) -> tuple[str, bool]:
    """Its kind, and whether it went as it should."""
    rng = Random(seed)
    (kind,) = rng.choices([whole, streamed, with_schema, malformed, cut_off], weights=[30, 30, 10, 15, 15])
    return kind.__name__.replace("_", " "), kind(url, rng.choice(cases), rng)


def respond(url: str, body: dict[str, Any] | bytes) -> tuple[int, dict[str, Any]]:
    with closing(post(url, body)) as connection:
        response = connection.getresponse()
        return response.status, json.load(response)


def whole(url: str, case: Case, rng: Random) -> bool:
    status, answer = respond(url, {"messages": case.messages, "max_tokens": MAX_TOKENS, "logprobs": rng.random() < 0.5})
    return status == 200 and answer["choices"][0]["message"]["content"] == case.answer


def streamed(url: str, case: Case, rng: Random) -> bool:
    with closing(post(url, {"messages": case.messages, "max_tokens": MAX_TOKENS, "stream": True})) as connection:
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks_of(connection.getresponse())]
    return "".join(delta.get("content", "") for delta in deltas) == case.answer


def with_schema(url: str, case: Case, rng: Random) -> bool:
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    fields = {"response_format": form, "temperature": 1, "thinking_token_budget": 4}
    status, answer = respond(url, {"messages": case.messages} | fields)
    return status == 200 and answer["choices"][0]["message"]["content"] in ('["Red"]', '["Blue"]')


def malformed(url: str, case: Case, rng: Random) -> bool:
    good = json.dumps({"messages": case.messages}).encode()
    faults = [
        (400, good[: rng.randrange(len(good))]),
        (400, good.replace(b"base64,", b"base64,AAAA")),
        (400, good.replace(b'"user"', b'"robot"')),
        (400, {"messages": case.messages, "best_of": 2}),
        (400, {"messages": case.messages, "tool_choice": "required"}),
        (404, {"messages": case.messages, "model": "another"}),
        (413, good.ljust(MAX_BODY_BYTES + 1)),
    ]
    expected, body = rng.choice(faults)
    status, answer = respond(url, body)
    return status == expected and bool(answer["error"]["message"])


def cut_off(url: str, case: Case, rng: Random) -> bool:
    """In the upload, in the queue or in the answer. If the server wrote on, the next answer would take many minutes."""
    endless = {"messages": case.messages, "min_tokens": 100_000, "max_tokens": 100_000}
    place = rng.choice(["upload", "queue", "answer"])
    if place == "upload":
        post(url, json.dumps(endless).encode()[:100], claimed_length=1000).close()
    elif place == "queue":
        with closing(post(url, endless)):
            time.sleep(rng.uniform(0, 0.1))
    else:
        with closing(post(url, endless | {"stream": True})) as connection:
            next(chunks_of(connection.getresponse()))
    return whole(url, case, rng)
