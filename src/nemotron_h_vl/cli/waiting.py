"""On a CPU, reading a prompt can take many minutes. Say so beforehand, and show how far it has got."""

import sys
from collections.abc import Sequence
from typing import NoReturn

from torch import Tensor, nn
from tqdm import tqdm

from nemotron_h_vl.chat.media_decoder import Decoded
from nemotron_h_vl.cli.output import report
from nemotron_h_vl.multimodal.modeling_multimodal import MultimodalModel

BAR_DELAY = 1.0  # seconds; a pass that is quicker shows nothing
BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


def warn_of_wait(attached: Sequence[Decoded]) -> None:
    """One tile, or one frame, is as quick as it gets."""
    tile_counts = [len(decoded) for decoded in attached if decoded.item.kind == "image"]
    frame_counts = [len(decoded) for decoded in attached if decoded.item.kind == "video"]
    if max(tile_counts, default=1) > 1:
        subject = "The image has" if len(tile_counts) == 1 else "The images have"
        report(f"{subject} {sum(tile_counts)} tiles. On a CPU, a lower --max-num-tiles shortens the wait.")
    if max(frame_counts, default=1) > 1:
        subject = "The video has" if len(frame_counts) == 1 else "The videos have"
        report(f"{subject} {sum(frame_counts)} frames. On a CPU, a lower --max-frames shortens the wait.")


class PromptProgress:
    """A bar for each pass through the vision encoder or the language model, other than a step of decoding.

    Only on a CPU: a GPU is quick, and a hook on a layer would keep its decoding out of the CUDA graph. The hooks
    stay for good, because a `Conversation` drops its cache when they change.
    """

    def __init__(self, model: MultimodalModel) -> None:
        self.blocks = list(model.vision_model.get_submodule("radio_model.model.blocks").children())
        self.layers = list(model.language_model.backbone.layers)
        self.bar: tqdm[NoReturn] | None = None
        if model.device.type == "cpu":
            self.blocks[0].register_forward_pre_hook(self._start_tiles)
            self.layers[0].register_forward_pre_hook(self._start_tokens)
            for module in [*self.blocks, *self.layers]:
                module.register_forward_hook(self._advance)

    def _start_tiles(self, _block: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        tokens = inputs[0]  # a row for each tile, or the patches of all images in one sequence
        unit = "tile(s)" if tokens.ndim == 3 else "patches"
        self._open_bar(f"Encoding {len(tokens)} {unit}", len(self.blocks))

    def _start_tokens(self, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        length = inputs[0].shape[1]
        if length > 1:
            self._open_bar(f"Reading {length} tokens", len(self.layers))

    def _advance(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.update()
            if self.bar.n == self.bar.total:  # now, or the answer would start on its line
                self.close()

    def _open_bar(self, description: str, steps: int) -> None:
        self.bar = tqdm(
            desc=description, total=steps, file=sys.stderr, delay=BAR_DELAY, leave=False, bar_format=BAR_FORMAT
        )

    def close(self) -> None:
        """Erases the bar, which an error or Ctrl-C would leave."""
        if self.bar is not None:
            self.bar.close()
            self.bar = None
