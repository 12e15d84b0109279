"""The checking of draft tokens is not Parse's alone: it also rolls back Nano's recurrent states."""

import torch
from support import assert_close, text_ids
from support.decoding import exactly

from nemotron_h_vl.decoding.speculative import Speculation
from nemotron_h_vl.hf.compat import CACHE_NAME


@torch.no_grad()
def test_right_and_wrong_guesses_give_the_logits_of_an_uncached_run(model):
    sequence = model.generate(text_ids(1, 9), **exactly(12))
    want = model(sequence).logits
    cache = model.new_cache()
    model(sequence[:, :9], cache=cache)

    def guess(hidden, token):
        is_wrong = position % 3 == 0
        return sequence[:, position + 1, None] + is_wrong

    speculation = Speculation(guess)
    for position in range(9, 20):
        output = speculation.step(model, {"input_ids": sequence[:, position, None], CACHE_NAME: cache})
        assert_close(output.logits[:, 0], want[:, position])
    speculation.finish(cache)
    assert 0 < speculation.stats.accepted < speculation.stats.drafted
    assert_close(model(sequence[:, 20:], cache=cache).logits[:, 0], want[:, 20])
