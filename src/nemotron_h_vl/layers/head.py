"""From a decoder's last states to what `forward` returns: logits, a loss, or both."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemotron_h_vl.layers.batch_layout import BatchLayout
from nemotron_h_vl.ops.cross_entropy import IGNORED_LABEL, summed_loss, summed_loss_without_logits
from nemotron_h_vl.ops.linear_cpu import fast_products


def apply_head(head: nn.Module, hidden: Tensor) -> Tensor:
    with fast_products(hidden):
        logits: Tensor = head(hidden)
    return logits.float()


def next_token_targets(labels: Tensor, layout: BatchLayout) -> Tensor:
    """What each position predicts. A label counts if it is unmasked, and follows an unmasked position of its sample."""
    shape = (layout.batch, layout.length)
    if labels.shape != shape:
        raise ValueError(f"labels has shape {tuple(labels.shape)}, but the input has {shape} positions.")
    targets = labels[:, 1:]
    if layout.unmasked is not None or layout.samples is not None:
        unmasked = layout.mask(labels.device)
        samples = torch.zeros_like(labels) if layout.samples is None else layout.samples.to(labels.device)
        # The sample of the latest unmasked position, or -1 if there has been none. A cached row has one sample.
        before_call = labels.new_tensor([0 if length else -1 for length in layout.cached_lengths])
        latest = samples.where(unmasked, before_call[:, None]).cummax(dim=1).values
        counts = unmasked[:, 1:] & (latest[:, :-1] == samples[:, 1:])
        targets = targets.where(counts, IGNORED_LABEL)
    return F.pad(targets, (0, 1), value=IGNORED_LABEL)


def logits_and_loss(
    head: nn.Module, hidden: Tensor, targets: Tensor | None, logits_to_keep: int | Tensor, skip_logits: bool | None
) -> tuple[Tensor | None, Tensor | None]:
    """The loss is a sum. `logits_to_keep` is a count from the end, 0 for all, or a tensor of positions."""
    keeps_all = isinstance(logits_to_keep, int) and logits_to_keep == 0
    can_skip = targets is not None and keeps_all
    if skip_logits is None:
        skip_logits = head.training and can_skip
    if skip_logits and not can_skip:
        raise ValueError("skip_logits=True needs labels, and excludes logits_to_keep.")

    logits = None
    if not skip_logits:
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = apply_head(head, hidden[:, kept])
    if targets is None:
        return logits, None
    if logits is not None and keeps_all:
        return logits, summed_loss(logits, targets)
    return logits, summed_loss_without_logits(head, hidden, targets)


def mean_loss(total: Tensor, targets: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    count = (targets != IGNORED_LABEL).sum() if num_items_in_batch is None else num_items_in_batch
    return total / torch.as_tensor(count, device=total.device).clamp(min=1)
