"""Prompts and comparisons for the tests of the static step and the CUDA graph."""

import torch
from support import assert_close, scattered_mask, text_ids

EAGER = {"disable_compile": True}
STATIC = {"cache_implementation": "static"}


def ragged(model, length=40, batch=3):
    """Rows of different lengths."""
    return {
        "input_ids": text_ids(batch, length).to(model.device),
        "attention_mask": scattered_mask(batch, length, 1).to(model.device),
    }


def exactly(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


def logits_of(model, inputs, count=5, **options):
    output = model.generate(**inputs, **exactly(count), output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(output.logits)


def assert_equals_eager(model, inputs, count=5, **options):
    """Gives the logits."""
    got = logits_of(model, inputs, count, **options)
    assert_close(got, logits_of(model, inputs, count, **options, **EAGER))
    return got


def tensors_of(cache):
    return [tensor for layer in cache.layers for tensor in layer.tensors.values()]


def at_each_step(function):
    """As `logits_processor`."""

    def processor(ids, scores):
        function()
        return scores

    return [processor]
