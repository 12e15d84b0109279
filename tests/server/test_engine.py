"""The engine on a GPU, where steps replay a CUDA graph and a token reaches the host one step late."""

import json

import pytest
import torch
from support import assert_close, checkpoints, data_url, encoded, picture, says
from support.serving import linked

from nemotron_h_vl.server.engine import Engine
from nemotron_h_vl.server.requests import read_request
from nemotron_h_vl.server.settings import Settings


class Pieces(list):
    send = list.append

    def check(self):
        pass


def answer(engine, **fields):
    """The reply, its tokens and their log-probabilities."""
    messages = [says("user", linked(data_url(encoded(picture(0, 60, 60)))), "Hi")]
    pieces = Pieces()
    engine.answer(read_request(json.dumps({"messages": messages, "max_tokens": 6} | fields).encode()), pieces)
    tokens = [token for piece in pieces for token in piece.tokens]
    return pieces[-1].reply, tokens, torch.tensor([entry["logprob"] for piece in pieces for entry in piece.logprobs])


@pytest.mark.parametrize("fields", [{}, {"stop": "aa"}], ids=str)
def test_a_gpu_answers_as_the_cpu_does_and_keeps_its_graph(cuda, processor, fields):
    letter = processor.tokenizer.convert_tokens_to_ids("a")
    bias = {letter: 100 if fields else 1}
    fields = fields | {"logprobs": True, "frequency_penalty": 1, "min_tokens": 3, "logit_bias": bias}
    on_cpu, on_gpu = (
        Engine(checkpoints.make_model(hybrid_override_pattern="M*-").to(device), processor, Settings("tiny"))
        for device in ("cpu", "cuda")
    )
    want_reply, want_tokens, want_logprobs = answer(on_cpu, **fields)
    assert len(want_tokens) == (2 if "stop" in fields else 6)
    graphs = []
    for _ in range(2):
        reply, tokens, logprobs = answer(on_gpu, **fields)
        assert (reply.answer, reply.completion_tokens, tokens) == (want_reply.answer, len(want_tokens), want_tokens)
        assert_close(logprobs, want_logprobs, 1e-3)
        graphs.append(on_gpu.model.capturable_decoder.graph_slot.step)
    assert reply.reused_tokens > 0
    assert graphs[0] is graphs[1] is not None
