"""What the host does for each token, counted on pretend CUDA tensors: few launches, and no wait for the device."""

import inspect

import pytest
import torch
from support import checkpoints, parse_checkpoints, picture, text_ids
from support.decoding import EAGER, ragged
from support.pretend_cuda import pretend_cuda
from transformers.generation.streamers import BaseStreamer
from transformers.generation.utils import DeferredStopCheck

from nemotron_h_vl import Conversation
from nemotron_h_vl.documents import ModelParser

# On CUDA, transformers 5.17 waits for the stop flag at each token.
WAITS = 0 if "is_compiled" in inspect.signature(DeferredStopCheck.is_supported).parameters else 1
MOST_LAUNCHES = 45  # the graph, the head, and transformers' own bookkeeping


@pytest.fixture
def activity():
    with pretend_cuda() as activity:
        yield activity


@pytest.fixture
def model(activity):
    return checkpoints.make_model(hybrid_override_pattern="M*-").to("cuda", torch.bfloat16)


def work_for_a_token(activity, decode):
    """The launches and the waits by which an answer of five tokens exceeds one of four."""
    decode(2)  # which captures the graph
    counts = []
    for tokens in (4, 5):
        activity.launches.clear()
        activity.waits.clear()
        decode(tokens)
        counts.append((len(activity.launches), len(activity.waits)))
    return counts[1][0] - counts[0][0], counts[1][1] - counts[0][1]


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 0}], ids=str)
def test_generate(activity, model, batch, options):
    inputs = ragged(model, batch=batch)
    launches, waits = work_for_a_token(
        activity, lambda count: model.generate(**inputs, **options, max_new_tokens=count)
    )
    assert launches <= MOST_LAUNCHES
    assert waits == WAITS


def test_eager_decoding_launches_every_kernel_and_waits(activity, model):
    ids = text_ids(1, 9).cuda()
    launches, waits = work_for_a_token(activity, lambda count: model.generate(ids, max_new_tokens=count, **EAGER))
    assert launches > MOST_LAUNCHES
    assert waits > 0


def test_a_conversation(activity, model, processor):
    def ask(count):
        Conversation(model, processor).ask("Hello.", max_new_tokens=count)

    launches, waits = work_for_a_token(activity, ask)
    assert launches <= MOST_LAUNCHES
    assert waits == WAITS


@pytest.mark.filterwarnings("ignore:Page 1 was cut off")
def test_a_page(activity):
    model = parse_checkpoints.make_model().to("cuda", torch.bfloat16)
    processor = parse_checkpoints.make_processor()

    def parse(count):
        ModelParser(model, processor, max_new_tokens=count).parse(picture(0, 150, 70))

    launches, waits = work_for_a_token(activity, parse)
    assert launches <= MOST_LAUNCHES
    assert waits == WAITS


class Collector(BaseStreamer):
    def __init__(self):
        self.tokens = []

    def put(self, value):
        self.tokens += value.flatten().tolist()

    def end(self):
        pass


@pytest.mark.parametrize("count", [1, 2, 4])
def test_the_step_after_the_end_of_an_answer_leaves_no_trace(model, count):
    ids = text_ids(1, 9).cuda()
    want = model.float().generate(ids, max_new_tokens=count, **EAGER)[0].tolist()
    streamer = Collector()
    got = model.generate(ids, max_new_tokens=9, eos_token_id=want[-1], streamer=streamer)
    assert got[0].tolist() == streamer.tokens == want


def test_a_callers_own_processor_sees_no_step_after_the_end(model):
    ids = text_ids(1, 9).cuda()
    last = model.float().generate(ids, max_new_tokens=3, **EAGER)[0, -1].item()
    lengths = []

    def note_length(ids, scores):
        lengths.append(ids.shape[1])
        return scores

    model.generate(ids, max_new_tokens=9, eos_token_id=last, logits_processor=[note_length])
    assert lengths == [9, 10, 11]
