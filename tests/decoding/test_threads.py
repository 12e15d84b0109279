"""Threads that share a model on a GPU. The GPU check runs this file last, since a fault here can end the process."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_close
from support.decoding import EAGER, logits_of, ragged


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Another call of generate")
def test_threads_can_share_a_model(model):
    prompts = [ragged(model.cuda(), length) for length in range(30, 38)]
    want = [logits_of(model, inputs, **EAGER) for inputs in prompts]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda inputs: logits_of(model, inputs), prompts))
    assert_close(torch.stack(got), torch.stack(want))
