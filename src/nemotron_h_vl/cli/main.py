"""Run a subcommand, and turn failures that a user can fix into short messages."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from nemotron_h_vl.checkpoints.exhaustion import is_out_of_memory
from nemotron_h_vl.cli.arguments import parse_arguments, processor_options
from nemotron_h_vl.cli.output import USER_ERRORS, report, report_error, reporting, write_any_character
from nemotron_h_vl.cli.preflight import prepare

# As a shell reports a program that a signal ended: 128 and the signal's number.
INTERRUPTED = 130
BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    write_any_character()
    try:
        with reporting():
            prepare(args)
            if args.command in ("ask", "chat", "batch", "serve") and "torch" not in sys.modules:
                report("Starting PyTorch")
            # Imported late, because torch takes seconds to import and --help should not.
            command = import_module(f".{args.command}", __package__)
            command.run(args, processor_options(args))
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # the reader has seen enough; keep Python from flushing to it at exit
        null_device = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null_device, sys.stdout.fileno())
        return BROKEN_PIPE
    except Exception as error:
        if not (isinstance(error, USER_ERRORS) or is_out_of_memory(error)):
            raise
        report_error(error)
        return 1
    return 0
