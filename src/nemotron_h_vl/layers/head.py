"""From a decoder's last states to what `forward` returns: logits, a loss, or both."""

import torch
from torch import Tensor, nn

from nemotron_h_vl.ops.cross_entropy import IGNORED_LABEL, summed_loss, summed_loss_without_logits
from nemotron_h_vl.ops.linear_cpu import fast_products


def apply_head(head: nn.Module, hidden: Tensor) -> Tensor:
    with fast_products(hidden):
        logits: Tensor = head(hidden)
    return logits.float()


def logits_and_loss(
    head: nn.Module, hidden: Tensor, targets: Tensor | None, logits_to_keep: int | Tensor, skip_logits: bool | None
) -> tuple[Tensor | None, Tensor | None]:
    """The loss is a sum. `logits_to_keep` is a count from the end, 0 for all, or a tensor of positions."""
    keeps_all = isinstance(logits_to_keep, int) and not logits_to_keep
    can_skip = targets is not None and keeps_all
    if skip_logits and not can_skip:
        raise ValueError("skip_logits=True needs labels, and excludes logits_to_keep.")
    logits = None
    if not (head.training and can_skip if skip_logits is None else skip_logits):
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = apply_head(head, hidden[:, kept])
    if targets is None:
        return logits, None
    if targets.shape != hidden.shape[:2]:
        raise ValueError(
            f"labels has shape {tuple(targets.shape)}, but the input has {tuple(hidden.shape[:2])} positions."
        )
    if logits is not None and keeps_all:
        return logits, summed_loss(logits, targets)
    return logits, summed_loss_without_logits(head, hidden, targets)


def mean_loss(total: Tensor, targets: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    count = (targets != IGNORED_LABEL).sum() if num_items_in_batch is None else num_items_in_batch
    return total / torch.as_tensor(count, device=total.device).clamp(min=1)
