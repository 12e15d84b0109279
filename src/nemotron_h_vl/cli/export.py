"""`nemotron-h-vl export`: a checkpoint, or one with an adapter -> a folder that transformers and vLLM both load."""

import signal
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from nemotron_h_vl.checkpoints.adapters import Adapter
from nemotron_h_vl.checkpoints.export import export_checkpoint
from nemotron_h_vl.checkpoints.loading import open_checkpoint
from nemotron_h_vl.cli.arguments import Options
from nemotron_h_vl.cli.output import report

# From `kill`, `docker stop` or a job scheduler, and from a terminal that closes. Windows has only the first.
STOP_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def run(args: Namespace, options: Options) -> None:
    destination = args.destination.expanduser()
    source = open_checkpoint(args.source, args.revision)
    adapter = Adapter(args.adapter) if args.adapter else None
    with _cleaning_up_when_stopped():
        export_checkpoint(
            source,
            destination,
            adapter=adapter,
            quantize=args.quantize,
            for_vllm=args.for_vllm,
            overwrite=args.overwrite,
        )
    report(f"Wrote {destination}")


@contextmanager
def _cleaning_up_when_stopped() -> Iterator[None]:
    """By default these signals end Python at once, and no `finally` runs. One that nohup ignores stays so."""

    def leave(number: int, _frame: object) -> None:
        raise SystemExit(128 + number)

    may_handle = threading.current_thread() is threading.main_thread()
    handled = [number for number in STOP_SIGNALS if may_handle and signal.getsignal(number) is signal.SIG_DFL]
    for number in handled:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
