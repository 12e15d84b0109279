"""The flags that name a model and say where it runs -> a checkpoint."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from nemotron_h_vl.checkpoints.choice import choose_checkpoint
from nemotron_h_vl.checkpoints.finding import DownloadError
from nemotron_h_vl.checkpoints.loading import NanoCheckpoint

LESS_INPUT = "Lower --max-num-tiles or --max-frames."


def open_nano(args: Namespace) -> NanoCheckpoint:
    """It fits in memory. Without --model, it is the published one that suits this machine."""
    with _offering_the_demo():
        name = args.model
        device = args.device
        if name is None:
            name, device = choose_checkpoint(device, args.dtype)
        checkpoint = NanoCheckpoint(name, args.revision, device, args.dtype)
        checkpoint.check_memory()
    return checkpoint


@contextmanager
def _offering_the_demo() -> Iterator[None]:
    try:
        yield
    except (DownloadError, MemoryError) as error:
        error.add_note("--model chooses a checkpoint, and --model demo is a toy that needs no download.")
        raise
