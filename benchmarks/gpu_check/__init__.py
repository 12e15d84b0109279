"""Check that the models compute the right thing on this GPU, and time them beside their targets and its limits.

It downloads nothing: the weights are random. The stages run most valuable first, each in its own process with a time
limit, and a stage that does not fit the GPU is skipped. The folder gains results.jsonl, a line for each result as it
comes, and summary.md, log.txt and profile.txt.

Exit status:
  0  every correctness check passed; a missed speed target is no failure
  1  a check failed, or a stage crashed or passed its time limit
  3  nothing failed, but --minutes ran out; continue with --resume
"""

import argparse
import math
from pathlib import Path

from benchmarks.common.report import write_to_docs
from benchmarks.gpu_check import plan, summary
from benchmarks.gpu_check.results import Results
from benchmarks.gpu_check.runner import Runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(stage.name for stage in [*plan.EARLY_STAGES, *plan.LATE_STAGES])
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the results")
    parser.add_argument("--minutes", type=float, default=math.inf, metavar="N", help="stop after this long")
    parser.add_argument(
        "--resume", type=Path, metavar="FILE", help="an earlier results.jsonl, whose finished stages are not repeated"
    )
    parser.add_argument("--only", nargs="+", metavar="STAGE", help=f"some of: {names}, tests")
    parser.add_argument(
        "--causal-conv1d",
        type=Path,
        metavar="ARCHIVE",
        help=f"where that package is not installed: its 1.7.0 sdist, to be built in the background for this GPU "
        f"alone, or the {plan.BUILT_CONVOLUTION} that such a run left in its folder",
    )
    purpose = parser.add_mutually_exclusive_group()
    purpose.add_argument("--rehearse", action="store_true", help="run every stage on the CPU, with tiny models")
    purpose.add_argument("--write", action="store_true", help="put the figures in docs/benchmarks.md")


def run(args: argparse.Namespace) -> int:
    if not args.minutes > 0:
        raise SystemExit(f"--minutes is {args.minutes:g}, and must be above 0.")
    for option, file in (("--resume", args.resume), ("--causal-conv1d", args.causal_conv1d)):
        if file is not None and not file.is_file():
            raise SystemExit(f"{option} is {file}, which is not a file.")
    stages = plan.choose_stages(args.only)
    results = Results.begin(args.out, args.resume, args.rehearse)
    Runner(results, args.minutes).run(stages, args.causal_conv1d)

    print(f"\n{summary.full_text(results, stages)}")
    status = summary.exit_status(results, stages)
    if args.write and status == summary.PASSED:
        write_to_docs("gpu", summary.figures_text(results))
    elif args.write:
        print("\nThe docs are unchanged, because the check did not pass.")
    return status
