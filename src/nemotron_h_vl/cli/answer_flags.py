"""The flags that `ask`, `chat` and `batch` share. Nothing here imports torch, so that --help is quick."""

import os
from argparse import ArgumentParser, _ActionsContainer
from pathlib import Path

from nemotron_h_vl.cli.flag_values import amount, count, count_from_zero, page_ranges, seed, temperature
from nemotron_h_vl.cli.parse_flags import PASSWORD_VARIABLE
from nemotron_h_vl.cli.shared_flags import add_device_flags, add_revision_flag

MODEL_HELP = "a repo id, a folder, or 'demo' for the toy model in this package"


def add_answer_flags(parser: ArgumentParser) -> None:
    answers = parser.add_argument_group("answers")
    answers.add_argument("--system", metavar="TEXT", help="the system prompt")
    answers.add_argument("--schema", metavar="FILE", type=Path, help="answer in JSON that fits this JSON schema")
    answers.add_argument("--think", action="store_true", help="reason before answering")
    answers.add_argument(
        "--thinking-budget", metavar="N", type=count_from_zero, help="reason for at most N tokens; implies --think"
    )
    answers.add_argument(
        "--max-new-tokens", metavar="N", type=count, help="longest answer (default: 1024, or 16384 with reasoning)"
    )
    answers.add_argument(
        "--temperature", metavar="T", type=temperature, help="0 is greedy (default: 0, or 0.6 with reasoning)"
    )
    answers.add_argument("--seed", metavar="N", type=seed, help="makes sampling repeatable")


def add_printing_flags(parser: ArgumentParser) -> None:
    printing = parser.add_argument_group("printing")
    printing.add_argument("--hide-reasoning", action="store_true", help="print only the answer")
    printing.add_argument("--json", action="store_true", help="print each reply as a line of JSON, with token counts")


def add_page_flags(parser: ArgumentParser) -> None:
    documents = parser.add_argument_group("PDFs and TIFFs")
    documents.add_argument("--pages", type=page_ranges, help="such as 1,4-6,9- (default: all)")
    documents.add_argument("--dpi", metavar="N", type=amount, help="resolution of a PDF's pages (default: as in parse)")
    documents.add_argument(
        "--password",
        default=os.environ.get(PASSWORD_VARIABLE),
        help=f"for PDFs that are encrypted (default: ${PASSWORD_VARIABLE})",
    )


def add_model_flags(parser: _ActionsContainer) -> None:
    parser.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help=MODEL_HELP + "; by default NVIDIA's BF16 checkpoint if it fits in memory, or else a smaller one",
    )
    add_revision_flag(parser)
    parser.add_argument("--adapter", metavar="NAME_OR_FOLDER", help="a LoRA adapter to run the model with")
    add_device_flags(parser)
