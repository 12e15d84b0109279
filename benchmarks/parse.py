"""Parse at the published size, with random weights.

speculative  decoding with the multi-token prediction head and without
pages        the `parse` command on whole A4 pages, loading included
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from benchmarks.common.generation import Stopwatch
from benchmarks.common.inputs import A4, DPI, PARSE_PROMPT, pdf_of, photograph
from benchmarks.common.measure import CPU, describe, in_new_process, medians, peak_bytes
from benchmarks.common.models import parse_processor, random_parse
from nemotron_h_vl import NemotronParseImageProcessor, RadioMBartPrefixForCausalLM
from nemotron_h_vl.cli.main import main as run_command

TOKENS = 200
REPEATS = 9
WRONG_DRAFTS = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", choices=("speculative", "pages"))
    parser.add_argument("--device", type=torch.device, default="cpu", help="for speculative; the command picks its own")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--dpi", type=int, default=DPI, help="for pages")
    parser.add_argument("--pages", type=int, nargs="+", default=[1, 10], help="for pages: a PDF of each length")


def run(args: argparse.Namespace) -> None:
    print(f"{args.dtype}; {describe(args.device)}")
    if args.part == "speculative":
        compare_decoding(args.device, args.dtype)
    else:
        time_pages(args.dtype, args.dpi, args.pages)


def build(device: torch.device, dtype: str) -> RadioMBartPrefixForCausalLM:
    model = random_parse(device, dtype)
    model.decoder.layer_norm.weight.data[::2] *= -1  # or the tied head would repeat one token
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, max_new_tokens=TOKENS)
    return model


@torch.no_grad()
def compare_decoding(device: torch.device, dtype: str) -> None:
    model = build(device, dtype)
    page = NemotronParseImageProcessor()(photograph().resize(A4), return_tensors="pt").to(device)
    row_count = len(page.pixel_values) // 4 + 1
    rows = torch.randn(row_count, model.config.decoder.d_model).to(model.lm_head.weight)
    model.encoder.forward = lambda *_: [rows]  # the vision encoder plays no part in decoding
    inputs = {"input_ids": torch.tensor([PARSE_PROMPT], device=device), **page}
    fit_draft_head(model, inputs)

    def decode(use_mtp: bool) -> tuple[float, ModelOutput]:
        stopwatch = Stopwatch(device)
        output = model.generate(**inputs, use_mtp=use_mtp, streamer=stopwatch, return_dict_in_generate=True)
        return stopwatch.seconds_a_token(TOKENS), output

    rounds = []
    for _ in range(REPEATS):
        plain, plain_output = decode(use_mtp=False)
        speculative, speculative_output = decode(use_mtp=True)
        rounds.append([plain, speculative])
    speed_ups = [plain / speculative for plain, speculative in rounds]
    low, middle, high = statistics.quantiles(speed_ups)
    plain, speculative = medians(rounds)
    print(f"visual rows  {row_count:,}")
    print(f"plain        {1 / plain:.1f} tokens/s")
    print(f"speculative  {1 / speculative:.1f} tokens/s")
    print(f"speed-up     {middle:.2f} in the median pair of runs (quartiles {low:.2f} and {high:.2f})")
    print(f"accepted     {speculative_output.draft_stats.acceptance_rate:.0%}")
    print(f"same tokens  {torch.equal(plain_output.sequences, speculative_output.sequences)}")


def fit_draft_head(model: RadioMBartPrefixForCausalLM, inputs: dict[str, Tensor]) -> None:
    """By least squares to the model's own answer, with a random tenth of the steps given a wrong token to guess."""
    output = model.generate(**inputs, use_mtp=False, output_hidden_states=True, return_dict_in_generate=True)
    answer = output.sequences[0, len(PARSE_PROMPT) :]
    decoder = model.decoder
    states = torch.cat([layers[-1][:, -1] for layers in output.hidden_states[:-1]])
    head_inputs = states + decoder.extra_proj[0](decoder.embed_tokens(answer[:-1]))
    rng = random.Random(0)
    guesses = [0 if rng.random() < WRONG_DRAFTS else token for token in answer[1:].tolist()]
    head_outputs = decoder.embed_tokens.weight[guesses]
    solution = torch.linalg.pinv(head_inputs.double()) @ head_outputs.double()
    decoder.extra_heads[0].weight.copy_(solution.T)


def time_pages(dtype: str, dpi: int, counts: list[int]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        in_new_process(save_checkpoint, folder / "model")
        for count in counts:
            seconds, peak = in_new_process(parse_pdf, folder, count, dtype, dpi)
            print(f"{count} page(s) of {TOKENS} tokens: {seconds:.0f} s, {peak / 1e9:.2f} GB of RAM", flush=True)


def save_checkpoint(folder: Path) -> None:
    model = build(CPU, "float32")
    model.save_pretrained(folder)
    parse_processor(model.config.vocab_size).save_pretrained(folder)


def parse_pdf(folder: Path, count: int, dtype: str, dpi: int) -> tuple[float, int]:
    """The command's seconds and peak memory."""
    pdf = folder / f"{count}.pdf"
    pdf.write_bytes(pdf_of([photograph().resize(A4)] * count))
    flags = [f"--model={folder / 'model'}", f"--output={folder}", f"--dtype={dtype}", f"--dpi={dpi}"]
    start = time.perf_counter()
    status = run_command(["parse", str(pdf), *flags])
    if status:
        raise RuntimeError(f"The parse command ended with status {status}.")
    return time.perf_counter() - start, peak_bytes(CPU)
