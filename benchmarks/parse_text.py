"""Parse's draft tokens from a PDF's own text, on a model that replays known outputs.

steps  the tokens a step over all pages, on a tiny decoder
time   the speed on the start of one page, at the published size

The model does all its work, and a logits processor then makes it choose the page's tokens. The multi-token prediction
head does its work too, and its guess is then replaced. That guess is wrong for every coordinate, and for enough other
tokens to give the 1.85 tokens a step that are reported for the published head.
"""

import argparse
import random
import statistics
from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoTokenizer

from benchmarks.common.generation import Stopwatch
from benchmarks.common.inputs import A4
from benchmarks.common.measure import CPU, describe
from benchmarks.common.models import SMALL_VISION_ENCODER, random_parse
from benchmarks.common.replayed_pages import ORDERS, X_TOKENS, Y_TOKENS, replayed_pages, train_tokenizer
from nemotron_h_vl import NemotronParseImageProcessor, NemotronParseProcessor
from nemotron_h_vl.decoding.draft_stats import DraftStats
from nemotron_h_vl.parse.generation import DRAFT_TOKENS

WRONG_GUESSES = 0.1
A4_ROWS = 2201
PROMPT = [2, 0]
TINY_DECODER = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 1, "self_attention_kv_heads": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", choices=("steps", "time"))
    parser.add_argument("--tokenizer", help="a folder with Parse's; default: one that is trained on the pages")
    parser.add_argument("--pages", type=int, default=6, help="for steps, spread over the docs; default: %(default)s")
    parser.add_argument("--tokens", type=int, default=100, help="for time; default: %(default)s")
    parser.add_argument("--repeats", type=int, default=2, help="for time; default: %(default)s")
    parser.add_argument("--device", type=torch.device, default="cpu", help="for time")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32", help="for time")


class Replay:
    """Has a model write given tokens, after a page of so many visual rows."""

    def __init__(self, device: torch.device, dtype: str, rows: int, coordinates: Sequence[int], **sizes: Any) -> None:
        self.model = random_parse(device, dtype, encoder=SMALL_VISION_ENCODER, **sizes)
        self.model.generation_config.update(eos_token_id=None, forced_eos_token_id=None)
        visual_rows = torch.randn(rows, self.model.config.decoder.d_model).to(self.model.lm_head.weight)
        self.model.encoder.forward = lambda *_: [visual_rows]  # the vision encoder plays no part in decoding
        self.head = self.model._guess_next_token
        self.model._guess_next_token = self.guess
        self.coordinates = set(coordinates)
        page = NemotronParseImageProcessor()(Image.new("RGB", (64, 16)), return_tensors="pt").to(device)
        self.inputs = {"input_ids": torch.tensor([PROMPT], device=device), **page}

    def __call__(self, answer: list[int], **options: Any) -> tuple[DraftStats, float]:
        """Also gives the seconds for a token."""
        rng = random.Random(0)
        self.answer = answer
        self.guesses = [0 if token in self.coordinates or rng.random() < WRONG_GUESSES else token for token in answer]
        stopwatch = Stopwatch(self.model.device)
        output = self.model.generate(
            **self.inputs,
            **options,
            max_new_tokens=len(answer),
            logits_processor=[self.choose],
            streamer=stopwatch,
            return_dict_in_generate=True,
        )
        if output.sequences[0, len(PROMPT) :].tolist() != answer:
            raise RuntimeError("generate did not return the tokens that the logits processor chose.")
        return output.draft_stats or DraftStats(), stopwatch.seconds_a_token(len(answer))

    def choose(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.position = ids.shape[1] - len(PROMPT)
        scores[:, self.answer[self.position]] += 1e4
        return scores

    def guess(self, hidden: Tensor, token: Tensor) -> Tensor:
        return self.head(hidden, token).fill_(self.guesses[self.position + 1])


def run(args: argparse.Namespace) -> None:
    pages = replayed_pages()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer) if args.tokenizer else train_tokenizer(pages)
    processor = NemotronParseProcessor(NemotronParseImageProcessor(), tokenizer)
    coordinates = tokenizer.convert_tokens_to_ids(X_TOKENS + Y_TOKENS)
    answers = [tokenizer.encode(page.output, add_special_tokens=False) for page in pages]
    texts = [processor.draft_ids(page.text) for page in pages]
    wrong_texts = texts[len(texts) // 2 :] + texts[: len(texts) // 2]  # of another page of the same docs

    if args.part == "steps":
        sizes = {
            "decoder": TINY_DECODER | {"vocab_size": len(tokenizer)},
            "class_token_start_idx": max(coordinates) + 1,
        }
        replay = Replay(CPU, "float32", 1, coordinates, **sizes)
        chosen = random.Random(0).sample(range(len(pages) // len(ORDERS)), max(args.pages // len(ORDERS), 1))
        numbers = {order: [len(ORDERS) * group + index for group in chosen] for index, order in enumerate(ORDERS)}
        count_steps(replay, numbers, answers, texts, wrong_texts)
    else:
        print(f"{args.dtype}; {describe(args.device)}; {A4_ROWS:,} visual rows, as for {A4} pixels")
        replay = Replay(args.device, args.dtype, A4_ROWS, coordinates)
        time_decoding(replay, answers[1][: args.tokens], texts[1], wrong_texts[1], args.repeats)


def count_steps(
    replay: Replay,
    numbers: dict[str, list[int]],
    answers: list[list[int]],
    texts: list[list[int]],
    wrong_texts: list[list[int]],
) -> None:
    """`numbers` are those of the pages for each order of the lines."""
    ways = {
        "the head alone": (None, None),
        "text, 7 ahead": (texts, 7),
        f"text, {DRAFT_TOKENS} ahead": (texts, DRAFT_TOKENS),
        "a wrong text": (wrong_texts, DRAFT_TOKENS),
    }
    print(f"{'tokens a step':16}{'all pages':>12}", *(f"{order:>24}" for order in numbers), "  drafts a step")
    for name, (drafts, ahead) in ways.items():
        by_order = []
        for pages in numbers.values():
            stats = DraftStats()
            for page in pages:
                draft_ids = drafts[page] if drafts else None
                stats += replay(answers[page], use_mtp=True, draft_ids=draft_ids, num_draft_tokens=ahead)[0]
            by_order.append(stats)
        total = sum(by_order, DraftStats())
        figures = [f"{stats.tokens_per_step:24.2f}" for stats in by_order]
        print(f"{name:16}{total.tokens_per_step:12.2f}", *figures, f"{total.drafted / total.steps:15.2f}", flush=True)


def time_decoding(replay: Replay, answer: list[int], text: list[int], wrong_text: list[int], repeats: int) -> None:
    """The ways alternate, so that a change in the machine's speed affects all."""
    ways: dict[str, dict[str, Any]] = {
        "ordinary": {"use_mtp": False},
        "the head alone": {"use_mtp": True},
        "a wrong text": {"use_mtp": True, "draft_ids": wrong_text},
        "text": {"use_mtp": True, "draft_ids": text},
    }
    rounds = [{name: replay(answer, **options) for name, options in ways.items()} for _ in range(repeats)]
    for name in ways:
        speed = 1 / statistics.median(each[name][1] for each in rounds)
        gain = statistics.median(each["the head alone"][1] / each[name][1] for each in rounds)
        steps = rounds[0][name][0].tokens_per_step
        print(f"{name:16}{speed:7.1f} tokens/s, {gain:.2f} times the head alone; {steps:.2f} tokens a step")
