"""`generate` repeats each prompt for its beams or return sequences. This runs only one of the copies."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LogitsProcessor

from nemotron_h_vl.layers.stack import Runner, StackCall, run_eagerly


class SharedPrompt(LogitsProcessor):
    """The prompt may come in several calls. It has ended when the first logits are processed, and rows then differ."""

    def __init__(self, copies: int, runner: Runner) -> None:
        self.copies = copies
        self.runner = runner
        self.has_ended = False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        self.has_ended = True
        return scores

    def run(self, call: StackCall) -> list[Tensor]:
        """As a `Runner`."""
        if self.has_ended:
            return self.runner(call)
        assert call.cache is not None
        call.cache.batch_select_indices(torch.arange(0, call.layout.batch, self.copies))
        first_copies = replace(call, embeds=call.embeds[:: self.copies], layout=call.layout.every_nth_row(self.copies))
        results = run_eagerly(first_copies)
        call.cache.batch_repeat_interleave(self.copies)
        if call.attentions is not None:
            call.attentions[:] = self._repeated(call.attentions)
        return self._repeated(results)

    def _repeated(self, tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.repeat_interleave(self.copies, dim=0) for tensor in tensors]


def may_treat_rows_differently(modules: Iterable[nn.Module]) -> bool:
    """PEFT's `adapter_names` hands each layer an adapter for every row, by a hook that takes keywords."""
    return any(module._forward_pre_hooks_with_kwargs for module in modules)
