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
def select_tokens(embeddings: Tensor, rate: float) -> Tensor:
    """One video's embeddings (frames, tokens, size) -> which to keep (frames, tokens)."""
    frames, tokens, _ = embeddings.shape
    if not rate:
        return embeddings.new_ones((frames, tokens), dtype=torch.bool)
    # As published: scores have the embeddings' dtype, so ties are common, and they go to the earlier token.
    change = embeddings.new_full((frames, tokens), torch.inf)
    for frame in range(1, frames):
        change[frame] = 1 - F.cosine_similarity(embeddings[frame], embeddings[frame - 1], dim=-1)
    ranking = change.flatten().argsort(descending=True, stable=True)
    kept = torch.zeros_like(ranking, dtype=torch.bool).index_fill_(0, ranking[: count_kept(frames, tokens, rate)], True)
    return kept.view(frames, tokens)
