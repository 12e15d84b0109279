"""Make a model with seeded weights write a given text."""

import torch


def dictated(processor, text):
    """Options of `generate` that force these tokens, one at each step."""
    tokens = processor.tokenizer.encode(text, add_special_tokens=False)
    remaining = iter(tokens)

    def force(ids, scores):
        forced = torch.full_like(scores, -torch.inf)
        forced[:, next(remaining)] = 0
        return forced

    return {"logits_processor": [force], "max_new_tokens": len(tokens)}
