"""The flags that name a model and say where it runs -> a checkpoint."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch

from nemotron_h_vl.chat.constraints import Constraints
from nemotron_h_vl.checkpoints.adapters import Adapter, check_vocabulary
from nemotron_h_vl.checkpoints.checks import check_processor
from nemotron_h_vl.checkpoints.choice import choose_checkpoint
from nemotron_h_vl.checkpoints.finding import DownloadError
from nemotron_h_vl.checkpoints.loading import NanoCheckpoint
from nemotron_h_vl.nano.modeling_nemotron_h_vl import NemotronH_Nano_VL_V2
from nemotron_h_vl.nano.processing_nemotron_h_vl import NemotronNanoVLV2Processor

LESS_INPUT = "Lower --max-num-tiles or --max-frames."


class ChatModel:
    """The model of `ask`, `chat` or `batch`. All that can be checked without its weights is checked at once."""

    def __init__(self, args: Namespace) -> None:
        self.checkpoint = open_nano(args)
        self.adapter = Adapter(args.adapter) if args.adapter else None
        self.seed: int | None = args.seed
        if self.adapter is None:
            self.processor = self.checkpoint.load_processor()
        else:
            self.processor = cast(NemotronNanoVLV2Processor, self.adapter.load_processor(self.checkpoint))
            check_processor(self.processor, self.checkpoint.config, self.adapter.name)
        Constraints(self.processor.tokenizer, stop_ids=(), response_format=args.response_format)  # refuses a bad schema

    def load(self) -> NemotronH_Nano_VL_V2:
        model = self.checkpoint.load_model()
        if self.adapter is not None:
            self.adapter.apply_to(model, self.checkpoint)
            check_vocabulary(self.checkpoint, self.processor, self.adapter)
        if self.seed is not None:
            torch.manual_seed(self.seed)
        return model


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
