"""Checks that two ways to compute agree."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.workload import EAGER, Inputs, workload_of

TOKENS = 12
# Of the error's norm over the reference's. bfloat16's rounding reaches 0.06 on the demo; unrelated values give over 1.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.2}


class Answer(NamedTuple):
    tokens: Tensor  # (batch, steps)
    logits: Tensor  # (batch, steps, vocabulary)


def answer_of(model: PreTrainedModel, inputs: Inputs, **options: Any) -> Answer:
    output = model.generate(
        **inputs, **options, max_new_tokens=TOKENS, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )
    return Answer(output.sequences[:, -TOKENS:].cpu(), torch.stack(output.logits, dim=1).cpu())


def check_against_eager(job: Job, name: str, model: PreTrainedModel, inputs: Inputs, **options: Any) -> None:
    """The options are for the default path. The reference has no graph and no speculative decoding."""
    eager_options = EAGER | {"use_mtp": False} if "use_mtp" in options else EAGER
    eager = answer_of(model, inputs, **eager_options)
    answer = answer_of(model, inputs, **workload_of(job).default_path, **options)
    check_answers(job, name, answer, eager, model.dtype)


def check_answers(job: Job, name: str, answer: Answer, reference: Answer, dtype: torch.dtype) -> None:
    """A near tie can fall either way, so a row is compared up to the first step that chooses another token."""
    differs = (answer.tokens != reference.tokens).long()
    earlier_differences = differs.cumsum(dim=1) - differs
    has_same_prefix = earlier_differences == 0
    check_close(job, name, answer.logits[has_same_prefix], reference.logits[has_same_prefix], TOLERANCES[dtype])


def check_close(job: Job, name: str, rows: Tensor, reference: Tensor, tolerance: float) -> None:
    """Both are (rows, width), and the worst row counts. A NaN fails."""
    errors = (rows.double() - reference.double()).norm(dim=1) / reference.double().norm(dim=1)
    worst = errors.max().item()
    job.check(name, worst <= tolerance, f"relative error {worst:.1e} in {len(rows)} rows; at most {tolerance:g} passes")
