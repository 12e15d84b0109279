"""Efficient Video Sampling: keep the tokens that changed most since the frame before."""

from numbers import Real

import torch
import torch.nn.functional as F
from torch import Tensor


def check_pruning_rate(rate: object) -> float:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= float(rate) < 1:
        raise ValueError(f"video_pruning_rate must be a number from 0 up to, but not including, 1; not {rate!r}.")
    return float(rate)


def count_kept(frames: int, tokens_per_frame: int, rate: float) -> int:
    """The first frame stays whole."""
    return max(tokens_per_frame, int(frames * tokens_per_frame * (1 - rate)))


@torch.no_grad()
def measure_change(frames: Tensor, previous: Tensor | None = None) -> Tensor:
    """Embeddings (frames, tokens, size) -> each one's change since the frame before; infinite if there is none."""
    # As published: scores have the embeddings' dtype, so ties are common.
    change = frames.new_full(frames.shape[:2], torch.inf)
    for index, frame in enumerate(frames):
        if previous is not None:
            change[index] = 1 - F.cosine_similarity(frame, previous, dim=-1)
        previous = frame
    return change


def select_tokens(change: Tensor, rate: float) -> Tensor:
    """The changes in one video (frames, tokens) -> which tokens to keep. A tie goes to the earlier one."""
    frames, tokens_per_frame = change.shape
    ranking = change.flatten().argsort(descending=True, stable=True)
    chosen = ranking[: count_kept(frames, tokens_per_frame, rate)]
    kept = torch.zeros_like(ranking, dtype=torch.bool).index_fill_(0, chosen, True)
    return kept.view_as(change)
