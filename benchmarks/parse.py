"""Parse at the published size, with random weights: decoding with and without drafts, and whole A4 pages.

python benchmarks/parse.py {drafts,pages} [--device cuda] [--dtype bfloat16] [--dpi 150]
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from full_width import Stopwatch, photograph
from measure import describe, in_new_process, peak_bytes
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

import nemotron_h_vl

A4, DPI, TOKENS, REPEATS = (1240, 1754), 150, 200, 9
PROMPT = [2, 0, 50004, 50008, 50001, 50009]
WRONG_DRAFTS = 0.1


def build(device: torch.device, dtype: str) -> Any:
    torch.manual_seed(0)
    config = nemotron_h_vl.NemotronParseConfig()
    with device:
        model = nemotron_h_vl.RadioMBartPrefixForCausalLM._from_config(config, dtype=dtype).eval()
    model.decoder.layer_norm.weight.data[::2] *= -1  # or the tied head would repeat one token
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, max_new_tokens=TOKENS)
    return model


def fit_draft_head(model: Any, inputs: dict[str, Any]) -> None:
    """By least squares to the model's own answer, with a random tenth of the steps given a wrong token to guess."""
    output = model.generate(**inputs, use_mtp=False, output_hidden_states=True, return_dict_in_generate=True)
    ids, decoder, rng = output.sequences[0, len(PROMPT) :], model.decoder, random.Random(0)
    states = torch.cat([step[-1][:, -1] for step in output.hidden_states[:-1]])
    given = states + decoder.extra_proj[0](decoder.embed_tokens(ids[:-1]))
    guesses = [0 if rng.random() < WRONG_DRAFTS else token for token in ids[1:].tolist()]
    solution = torch.linalg.pinv(given.double()) @ decoder.embed_tokens.weight[guesses].double()
    decoder.extra_heads[0].weight.copy_(solution.T)


@torch.no_grad()
def drafts(device: torch.device, dtype: str) -> None:
    model = build(device, dtype)
    page = nemotron_h_vl.NemotronParseImageProcessor()(photograph().resize(A4), return_tensors="pt").to(device)
    rows = [torch.randn(len(page.pixel_values) // 4 + 1, model.config.decoder.d_model).to(model.lm_head.weight)]
    model.encoder.forward = lambda *_: rows  # the tower plays no part in decoding
    inputs = {"input_ids": torch.tensor([PROMPT], device=device), **page}
    fit_draft_head(model, inputs)

    steps: dict[bool, list[float]] = {False: [], True: []}
    outputs = {}
    for _ in range(REPEATS):
        for use_mtp, own in steps.items():
            stopwatch = Stopwatch(device)
            outputs[use_mtp] = model.generate(
                **inputs, use_mtp=use_mtp, streamer=stopwatch, return_dict_in_generate=True
            )
            own.append((stopwatch.times[-1] - stopwatch.times[0]) / (TOKENS - 1))
    plain, drafted = map(statistics.median, steps.values())
    low, ratio, high = statistics.quantiles(a / b for a, b in zip(*steps.values(), strict=True))
    print(
        f"After {len(rows[0]):,} visual rows: {1 / plain:.1f} tokens/s plain, {1 / drafted:.1f} with drafts; "
        f"{ratio:.2f} times in the median pair of runs (quartiles {low:.2f} and {high:.2f}); "
        f"{outputs[True].draft_stats.acceptance_rate:.0%} accepted; same tokens: "
        f"{torch.equal(*(output.sequences for output in outputs.values()))}"
    )


def save(folder: Path) -> None:
    model = build(torch.device("cpu"), "float32")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(model.config.vocab_size)}, "w3"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w1", eos_token="w2")
    model.save_pretrained(folder)
    nemotron_h_vl.NemotronParseProcessor(nemotron_h_vl.NemotronParseImageProcessor(), tokenizer).save_pretrained(folder)


def parse(folder: Path, count: int, dtype: str, dpi: int) -> tuple[float, int]:
    from nemotron_h_vl.cli.main import main

    page, pdf, start = photograph().resize(A4), folder / f"{count}.pdf", time.perf_counter()
    page.save(pdf, save_all=True, append_images=[page] * (count - 1), resolution=DPI)
    flags = [f"--model={folder / 'model'}", f"--output={folder}", f"--dtype={dtype}", f"--dpi={dpi}"]
    assert main(["parse", str(pdf), *flags]) == 0
    return time.perf_counter() - start, peak_bytes(torch.device("cpu"))


def pages(dtype: str, dpi: int) -> None:
    """The `parse` command, which chooses its own device. Loading is included."""
    with tempfile.TemporaryDirectory() as name:
        in_new_process(save, Path(name, "model"))
        for count in (1, 10):
            seconds, peak = in_new_process(parse, Path(name), count, dtype, dpi)
            print(
                f"{count} page(s) of {TOKENS} tokens: {seconds:.0f} s, {peak / 1e9:.2f} GB of RAM at the peak",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("drafts", "pages"))
    parser.add_argument("--device", type=torch.device, default="cpu", help="for drafts")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--dpi", type=int, default=DPI, help="for pages")
    args = parser.parse_args()
    print(f"{args.dtype}; {describe(args.device)}")
    drafts(args.device, args.dtype) if args.part == "drafts" else pages(args.dtype, args.dpi)
