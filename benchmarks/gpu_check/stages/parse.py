"""Parse at the published size on A4 pages."""

import torch

from benchmarks.common.models import random_parse
from benchmarks.gpu_check import targets
from benchmarks.gpu_check.comparing import check_against_eager
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.kept_graph import report_replay
from benchmarks.gpu_check.limits import parse_tokens_a_second
from benchmarks.gpu_check.workload import DTYPE, EAGER, Inputs, never_stop, workload_of
from nemotron_h_vl import RadioMBartPrefixForCausalLM

BATCH = 8
PATCHES_A_ROW = 4  # that the encoder merges into one position


def measure(job: Job) -> None:
    work = workload_of(job)
    model = random_parse(work.device, DTYPE, **work.parse_sizes)
    never_stop(model)
    page = work.page_inputs([work.page_size])
    context = len(page["pixel_values"]) // PATCHES_A_ROW
    steps = 4 * work.steps  # they are short beside the vision encoder's time

    def report(name: str, batch: int, seconds: float) -> None:
        job.figure(name, batch / seconds, "tokens/s", parse_tokens_a_second(model, job.machine, batch, context))

    report(targets.PARSE, 1, work.seconds_a_step(model, page, steps, **work.default_path, use_mtp=False))
    report_replay(job, "Parse", model, parse_tokens_a_second(model, job.machine, 1, context))
    check_against_eager(job, "Parse at the published size equals eager", model, page, use_mtp=False)
    first_token = work.seconds_to_first_token(model, page, **work.default_path, use_mtp=False)
    job.figure("Parse, first token", first_token * 1e3, "ms")
    report("Parse, eager", 1, work.seconds_a_step(model, page, work.steps, **EAGER, use_mtp=False))

    measure_speculative(job, model, page, steps, guesses_right=True)
    measure_speculative(job, model, page, steps, guesses_right=False)
    measure_text_drafts(job, model, page, steps)
    pages = work.page_inputs([work.page_size] * BATCH)
    report(f"Parse, {BATCH} pages", BATCH, work.seconds_a_step(model, pages, steps, **work.default_path))


def measure_speculative(
    job: Job, model: RadioMBartPrefixForCausalLM, page: Inputs, steps: int, guesses_right: bool
) -> None:
    """The two ends of what a trained head can give."""
    work = workload_of(job)
    set_draft_head(model, guesses_right)
    options = {**work.default_path, "use_mtp": True}
    seconds = work.seconds_a_step(model, page, steps, **options)
    output = model.generate(**page, **options, max_new_tokens=steps, return_dict_in_generate=True)
    name = "Parse with MTP, right guesses" if guesses_right else "Parse with MTP, wrong guesses"
    job.figure(name, 1 / seconds, "tokens/s")
    job.figure(f"{name}: draft tokens accepted", 100 * output.draft_stats.acceptance_rate, "%")
    check_against_eager(job, f"{name}, equals eager", model, page, use_mtp=True)


def measure_text_drafts(job: Job, model: RadioMBartPrefixForCausalLM, page: Inputs, steps: int) -> None:
    """With the model's own answer as the text, which is the most that one can give."""
    work = workload_of(job)
    options = {**work.default_path, "use_mtp": False}
    answer = model.generate(**page, **options, max_new_tokens=2 * steps)[0, page["input_ids"].shape[1] :]
    seconds = work.seconds_a_step(model, page, steps, **options, draft_ids=answer)
    job.figure("Parse with drafts from a right text", 1 / seconds, "tokens/s")
    check_against_eager(job, "Parse with drafts from a text equals eager", model, page, use_mtp=False, draft_ids=answer)


@torch.no_grad()
def set_draft_head(model: RadioMBartPrefixForCausalLM, guesses_right: bool) -> None:
    """With random weights and a tied head, the model repeats one token. So the same state again is the right guess."""
    projection = model.decoder.extra_proj[0]
    head = model.decoder.extra_heads[0]
    for tensor in (projection.weight, projection.bias, head.bias):
        tensor.zero_()
    identity = torch.eye(len(head.weight))
    head.weight.copy_(identity if guesses_right else -identity)
