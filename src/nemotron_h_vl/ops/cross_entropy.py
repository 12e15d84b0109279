"""The next-token loss, without the logits of the whole sequence: they take 0.5 MB a token."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

IGNORED_LABEL = -100
LOGITS_AT_A_TIME = 2**25
PARTS_FOR_OTHER_HEADS = 16  # a fixed number, so that every process calls a sharded head equally often


def next_token_targets(labels: Tensor, attention_mask: Tensor | None, samples: Tensor | None) -> Tensor:
    """What each position predicts. A label counts if it is live and follows a live position of its own sample."""
    if attention_mask is not None or samples is not None:
        live = torch.ones_like(labels) if attention_mask is None else attention_mask.to(labels.device)
        sample = torch.zeros_like(live, dtype=torch.int32) if samples is None else samples.to(labels.device)
        if len(labels) != len(live) or labels.shape[1] > live.shape[1]:
            raise ValueError(
                f"labels has shape {tuple(labels.shape)}, but the input has {tuple(live.shape)} positions."
            )
        latest = sample.where(live.bool(), -1).cummax(dim=1).values
        counts = F.pad(live[:, 1:].bool() & (latest[:, :-1] == sample[:, 1:]), (1, 0))
        labels = labels.where(counts[:, -labels.shape[1] :], IGNORED_LABEL)
    return F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    targets = targets.flatten().to(logits.device)
    return F.cross_entropy(logits.flatten(0, -2).float(), targets, ignore_index=IGNORED_LABEL, reduction="sum")


def summed_loss_without_logits(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    """`summed_loss(head(hidden), targets)`. Positions without a target never reach the head."""
    wanted = targets != IGNORED_LABEL
    hidden, targets = hidden[wanted.to(hidden.device)], targets[wanted]
    if type(head).forward is nn.Linear.forward and head.bias is None:
        with LossInPlaceOfProduct(targets):
            losses: Tensor = head(hidden)
        return losses.float().sum()
    parts = zip(*(each.tensor_split(PARTS_FOR_OTHER_HEADS) for each in (hidden, targets)), strict=True)
    sums = [checkpoint(lambda x, own: summed_loss(head(x), own), *part, use_reentrant=False) for part in parts]
    return torch.stack(sums).sum()


class LossInPlaceOfProduct(TorchFunctionMode):
    """The head is still called as a module, so that FSDP and offloading fetch its weight."""

    def __init__(self, targets: Tensor) -> None:
        super().__init__()
        self.targets = targets

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is not F.linear:
            return function(*args, **kwargs or {})
        hidden, weight = args[:2]
        if torch.is_autocast_enabled(device := hidden.device.type):
            hidden = hidden.to(torch.get_autocast_dtype(device))
        if (wrong := self.targets[(self.targets < 0) | (self.targets >= len(weight))]).numel():
            raise ValueError(f"A label is {int(wrong[0])}; it must be {IGNORED_LABEL} or from 0 to {len(weight) - 1}.")
        return LinearCrossEntropy.apply(hidden, weight, self.targets.to(hidden.device))


class LinearCrossEntropy(torch.autograd.Function):
    """Each token's loss, from hidden (tokens, size), weight (vocabulary, size) and targets (tokens).

    It goes through the vocabulary in blocks, not through the tokens, so each part of the weight's gradient is written
    once: there is no second copy of it, and no sum in 16 bits.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        log_sum = hidden.new_full(targets.shape, -torch.inf, dtype=torch.promote_types(hidden.dtype, torch.float32))
        chosen = torch.zeros_like(log_sum)
        for rows in _blocks(len(hidden), len(weight)):
            logits = (hidden @ weight[rows].to(hidden.dtype).T).to(log_sum.dtype)
            column, is_here = _find_targets(targets, rows)
            chosen = logits.gather(1, column)[:, 0].where(is_here, chosen)
            log_sum = log_sum.logaddexp(logits.logsumexp(dim=1))
        ctx.save_for_backward(hidden, weight, targets, log_sum)
        return log_sum - chosen

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, targets, log_sum = ctx.saved_tensors
        for_hidden = torch.zeros_like(hidden, dtype=log_sum.dtype)
        for_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for rows in _blocks(len(hidden), len(weight)):
            block, (column, is_here) = weight[rows].to(hidden.dtype), _find_targets(targets, rows)
            for_logits = (hidden @ block.T).to(log_sum.dtype).sub_(log_sum[:, None]).exp_()
            for_logits.scatter_add_(1, column, -is_here[:, None].to(log_sum.dtype))
            for_logits = for_logits.mul_(gradient[:, None]).to(hidden.dtype)
            for_hidden += for_logits @ block
            if for_weight is not None:
                for_weight[rows] = for_logits.T @ hidden
        return for_hidden.to(hidden.dtype), for_weight, None


def _blocks(tokens: int, vocabulary: int) -> list[slice]:
    height = min(max(LOGITS_AT_A_TIME // max(tokens, 1) // 64, 1) * 64, 8192)
    return [slice(start, min(start + height, vocabulary)) for start in range(0, vocabulary, height)]


def _find_targets(targets: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """Each target's column (tokens, 1) in a block of the vocabulary, and whether it is in that block at all."""
    inside = targets.clamp(rows.start, rows.stop - 1)
    return inside[:, None] - rows.start, inside == targets
