"""The next-token loss, without the logits of the whole sequence: they take 0.5 MB a token."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

IGNORED_LABEL = -100
LOGITS_AT_A_TIME = 2**25
MAX_BLOCK_ROWS = 8192
BLOCK_ROW_MULTIPLE = 64  # suits the tiles of matrix products
PARTS_FOR_OTHER_HEADS = 16  # a fixed number, so that every process calls a sharded head equally often


def summed_loss(logits: Tensor, targets: Tensor) -> Tensor:
    targets = targets.flatten().to(logits.device)
    logits = logits.flatten(0, -2).float()
    return F.cross_entropy(logits, targets, ignore_index=IGNORED_LABEL, reduction="sum")


def summed_loss_without_logits(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    """`summed_loss(head(hidden), targets)`. Positions without a target never reach the head."""
    has_target = targets != IGNORED_LABEL
    hidden = hidden[has_target.to(hidden.device)]
    targets = targets[has_target]
    is_plain_product = type(head).forward is nn.Linear.forward and head.bias is None
    if not is_plain_product:
        return _summed_loss_in_parts(head, hidden, targets)
    with LossInPlaceOfProduct(targets):
        losses: Tensor = head(hidden)
    return losses.float().sum()


def _summed_loss_in_parts(head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
    """For any head. The backward pass computes each part's logits again."""

    def loss_of(hidden_part: Tensor, target_part: Tensor) -> Tensor:
        return summed_loss(head(hidden_part), target_part)

    hidden_parts = hidden.tensor_split(PARTS_FOR_OTHER_HEADS)
    target_parts = targets.tensor_split(PARTS_FOR_OTHER_HEADS)
    sums = []
    for hidden_part, target_part in zip(hidden_parts, target_parts, strict=True):
        sums.append(checkpoint(loss_of, hidden_part, target_part, use_reentrant=False))
    return torch.stack(sums).sum()


class LossInPlaceOfProduct(TorchFunctionMode):
    """The head is still called as a module, so that FSDP and offloading fetch its weight."""

    def __init__(self, targets: Tensor) -> None:
        super().__init__()
        self.targets = targets

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if function is not F.linear:
            return function(*args, **(kwargs or {}))
        hidden, weight = args[:2]
        device_type = hidden.device.type
        if torch.is_autocast_enabled(device_type):
            hidden = hidden.to(torch.get_autocast_dtype(device_type))
        _check_targets(self.targets, vocabulary=len(weight))
        return LinearCrossEntropy.apply(hidden, weight, self.targets.to(hidden.device))


def _check_targets(targets: Tensor, vocabulary: int) -> None:
    wrong = targets[(targets < 0) | (targets >= vocabulary)]
    if wrong.numel():
        raise ValueError(f"A label is {int(wrong[0])}; it must be {IGNORED_LABEL} or from 0 to {vocabulary - 1}.")


class AutogradContext(Protocol):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...


class LinearCrossEntropy(torch.autograd.Function):
    """Each token's loss, from hidden (tokens, size), weight (vocabulary, size) and targets (tokens).

    It goes through the vocabulary in blocks, not through the tokens, so each part of the weight's gradient is written
    once: there is no second copy of it, and no sum in 16 bits.
    """

    @staticmethod
    def forward(ctx: AutogradContext, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        wide_dtype = torch.promote_types(hidden.dtype, torch.float32)
        log_sum = hidden.new_full(targets.shape, -torch.inf, dtype=wide_dtype)
        target_logits = torch.zeros_like(log_sum)
        for rows in _blocks(len(hidden), len(weight)):
            logits = (hidden @ weight[rows].to(hidden.dtype).T).to(wide_dtype)
            column, is_in_block = _find_targets(targets, rows)
            target_logits = torch.where(is_in_block, logits.gather(1, column)[:, 0], target_logits)
            log_sum = log_sum.logaddexp(logits.logsumexp(dim=1))
        ctx.save_for_backward(hidden, weight, targets, log_sum)
        return log_sum - target_logits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: AutogradContext, loss_gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        hidden, weight, targets, log_sum = ctx.saved_tensors
        wide_dtype = log_sum.dtype
        hidden_gradient = torch.zeros_like(hidden, dtype=wide_dtype)
        weight_gradient = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for rows in _blocks(len(hidden), len(weight)):
            block = weight[rows].to(hidden.dtype)
            column, is_in_block = _find_targets(targets, rows)

            # One buffer turns from the logits into their gradient: the softmax, less 1 at the target.
            logit_gradient = (hidden @ block.T).to(wide_dtype)
            logit_gradient.sub_(log_sum[:, None]).exp_()
            logit_gradient.scatter_add_(1, column, -is_in_block[:, None].to(wide_dtype))
            logit_gradient.mul_(loss_gradient[:, None])
            logit_gradient = logit_gradient.to(hidden.dtype)

            hidden_gradient += logit_gradient @ block
            if weight_gradient is not None:
                weight_gradient[rows] = logit_gradient.T @ hidden
        return hidden_gradient.to(hidden.dtype), weight_gradient, None


def _blocks(tokens: int, vocabulary: int) -> list[slice]:
    """Runs of the vocabulary, each with about `LOGITS_AT_A_TIME` logits for these tokens."""
    height = LOGITS_AT_A_TIME // max(tokens, 1)
    height -= height % BLOCK_ROW_MULTIPLE
    height = min(max(height, BLOCK_ROW_MULTIPLE), MAX_BLOCK_ROWS)
    return [slice(start, min(start + height, vocabulary)) for start in range(0, vocabulary, height)]


def _find_targets(targets: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
    """Each target's column (tokens, 1) in a block of the vocabulary, and whether it is in that block at all."""
    nearest_in_block = targets.clamp(rows.start, rows.stop - 1)
    column = nearest_in_block[:, None] - rows.start
    return column, nearest_in_block == targets
