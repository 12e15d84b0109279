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
from nemotron_h_vl.checkpoints.loading import ChatCheckpoint, open_chat_checkpoint
from nemotron_h_vl.cli.arguments import processor_options
from nemotron_h_vl.cli.output import as_flag
from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor

LESS_INPUT = "Lower --max-num-tiles or --max-frames, or Omni's --max-num-patches."


class ChatModel:
    """The model of `ask`, `chat`, `batch` or `serve`. All that can be checked without weights is checked at once."""

    def __init__(self, args: Namespace) -> None:
        self.checkpoint = open_model(args)
        self.adapter = Adapter(args.adapter) if args.adapter else None
        self.sources = [each.source for each in (self.checkpoint, self.adapter) if each is not None]
        self.full_name = " + ".join(source.full_name for source in self.sources)
        self.seed: int | None = args.seed
        self.processor: MultimodalProcessor
        if self.adapter is None:
            self.processor = self.checkpoint.load_processor()
        else:
            self.processor = cast(MultimodalProcessor, self.adapter.load_processor(self.checkpoint))
            check_processor(self.processor, self.checkpoint.config, self.adapter.name)
        Constraints(self.processor.tokenizer, stop_ids=(), response_format=args.response_format)  # refuses a bad schema

    def load(self) -> MultimodalModel:
        model = self.checkpoint.load_model()
        if self.adapter is not None:
            self.adapter.apply_to(model, self.checkpoint)
            check_vocabulary(self.checkpoint, self.processor, self.adapter)
        if self.seed is not None:
            torch.manual_seed(self.seed)
        return model


def open_model(args: Namespace) -> ChatCheckpoint:
    """It fits in memory. Without --model, it is the published one that suits this machine."""
    with _offering_the_demo():
        name = args.model
        device = args.device
        if name is None:
            name, device = choose_checkpoint(device, args.dtype)
        checkpoint = open_chat_checkpoint(name, args.revision, device, args.dtype)
        check_flags(args, checkpoint)
        checkpoint.check_memory()
    return checkpoint


def check_flags(args: Namespace, checkpoint: ChatCheckpoint) -> None:
    for name in processor_options(args):
        if name not in checkpoint.processor_class.media_options:
            raise ValueError(f"{as_flag(name)} is not for {checkpoint.title}. Leave it out.")


@contextmanager
def _offering_the_demo() -> Iterator[None]:
    try:
        yield
    except (DownloadError, MemoryError) as error:
        error.add_note("--model chooses a checkpoint, and --model demo is a toy that needs no download.")
        raise
