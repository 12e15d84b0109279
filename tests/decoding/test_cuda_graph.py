"""On a GPU, `generate` replays a CUDA graph that the model keeps. Its results are those of eager decoding."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import assert_close, assert_relatively_close, checkpoints, parse_checkpoints, picture, text_ids
from support.decoding import EAGER, assert_equals_eager, exactly, logits_of, ragged, tensors_of

from nemotron_h_vl import Conversation
from nemotron_h_vl.decoding import static_step
from nemotron_h_vl.decoding.graph_slot import slot_of
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.parse.processing_nemotron_parse import DEFAULT_PROMPT

pytestmark = pytest.mark.filterwarnings("error:.*without a CUDA graph")


@pytest.fixture
def model(cuda):
    return checkpoints.make_model(hybrid_override_pattern="M*-").cuda()


@pytest.fixture
def parse(cuda):
    return parse_checkpoints.make_model().cuda()


@pytest.fixture
def small_capacity(monkeypatch):
    monkeypatch.setattr(static_step, "MIN_POSITIONS_IN_BATCH", 16)
    monkeypatch.setattr(static_step, "MIN_POSITIONS_IN_ROW", 16)


def pages(count):
    images = [picture(0, 150, 70), picture(1, 30, 50)][:count]
    return parse_checkpoints.make_processor()(images, DEFAULT_PROMPT, return_tensors="pt").to("cuda")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)], ids=str)
def test_replayed_steps_equal_an_uncached_run(model, dtype, tolerance):
    inputs = ragged(model.to(dtype))
    output = model.generate(**inputs, **exactly(6), output_logits=True, return_dict_in_generate=True)
    assert slot_of(model).captures == 1

    mask = F.pad(inputs["attention_mask"], (0, 5), value=1)
    model.float().set_attn_implementation("eager")
    want = model(output.sequences[:, :-1], mask, logits_to_keep=6).logits
    assert_relatively_close(torch.stack(output.logits, dim=1), want, tolerance)


@pytest.mark.parametrize("device_map", ["cuda", {"vision_model": "cpu", "mlp1": "cpu", "language_model": 0}], ids=str)
def test_a_model_as_it_is_loaded_has_nothing_that_rules_out_the_graph(model, published, monkeypatch, device_map):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # other threads do not pretend
    loaded = type(model).from_pretrained(published, device_map=device_map)
    assert_equals_eager(loaded, ragged(model), 3)
    assert slot_of(loaded).captures == 1


def test_calls_with_other_prompts_share_one_graph(model):
    for length in (40, 9, 70):
        assert_equals_eager(model, ragged(model, length))
    assert slot_of(model).captures == 1


def test_another_batch_size_gets_another_graph(model):
    for batch in (3, 1, 1, 2):
        assert_equals_eager(model, ragged(model, batch=batch))
    assert slot_of(model).captures == 3


def test_a_nan_in_one_call_does_not_reach_the_next(model):
    embeds = torch.full((1, 30, 64), torch.nan, device="cuda")
    logits_of(model, {"inputs_embeds": embeds})
    assert_equals_eager(model, {"input_ids": text_ids(1, 9).cuda()})
    assert slot_of(model).captures == 1


def test_memory_follows_the_length_reached_and_not_the_limit(model):
    ids = text_ids(1, 9).cuda()
    third = model.generate(ids, **exactly(3), **EAGER)[0, -1].item()
    model.generate(ids, max_new_tokens=100_000, eos_token_id=third)
    assert slot_of(model).step.capacity == static_step.MIN_POSITIONS_IN_BATCH


@pytest.mark.usefixtures("small_capacity")
def test_a_call_that_outgrows_its_graph_moves_to_a_larger_one_which_the_next_call_keeps(model):
    inputs = {"input_ids": text_ids(2, 12).cuda()}
    for _ in range(2):
        assert_equals_eager(model, inputs, 10)
        assert slot_of(model).captures == 2
        assert slot_of(model).step.capacity == 32


@pytest.mark.usefixtures("small_capacity")
def test_a_short_call_does_not_stay_on_a_far_larger_graph(model):
    for length, capacity in ((200, 256), (9, 16)):
        assert_equals_eager(model, {"input_ids": text_ids(1, length).cuda()})
        assert slot_of(model).step.capacity == capacity


@pytest.mark.parametrize("name", ["A_log", "D", "dt_bias", "conv1d.weight", "out_proj.weight"])
def test_a_weight_that_changes_in_place_is_seen_by_the_same_graph(model, name):
    """The graph holds float32 copies of the first three."""
    inputs = ragged(model.half())
    logits_of(model, inputs, 2)
    model.language_model.backbone.layers[0].mixer.get_parameter(name).data += 3
    assert_relatively_close(logits_of(model, inputs, 2), logits_of(model, inputs, 2, **EAGER), 1e-2)
    assert slot_of(model).captures == 1


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"prefill_chunk_size": 13}, {"repetition_penalty": 2.0}], ids=str
)
def test_options_of_generate_give_the_eager_results(model, options):
    assert_equals_eager(model, ragged(model), **options)
    assert slot_of(model).captures == 1


def test_sampling_draws_the_same_tokens(model):
    outputs = []
    for options in ({}, {}, EAGER):
        torch.manual_seed(0)
        outputs.append(model.generate(**ragged(model), **exactly(6), do_sample=True, **options).tolist())
    assert outputs[0] == outputs[1] == outputs[2]


def test_a_returned_cache_is_untouched_by_later_calls_and_continues_rows_that_ended_early(model):
    inputs = ragged(model)
    stop = model.generate(**inputs, max_new_tokens=3)[0, -1].item()
    options = {"max_new_tokens": 7, "eos_token_id": stop, "return_dict_in_generate": True, "output_hidden_states": True}
    got = model.generate(**inputs, **options)
    want = model.generate(**inputs, **options, **EAGER)
    saved = [tensor.clone() for tensor in tensors_of(got[CACHE_NAME])]
    model.generate(inputs["input_ids"].flip(1), **options)
    assert all(map(torch.equal, tensors_of(got[CACHE_NAME]), saved))
    for ours, theirs in zip(got.hidden_states, want.hidden_states, strict=True):
        assert_close(torch.stack(ours), torch.stack(theirs))

    ids = torch.cat([got.sequences, text_ids(3, 4).cuda()], dim=1)
    more = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    continued = logits_of(model, more, cache=got[CACHE_NAME])
    assert_close(continued, logits_of(model, more, cache=want[CACHE_NAME], **EAGER))


def test_two_conversations_take_turns_on_one_graph(model, processor):
    def talk(**options):
        first = Conversation(model, processor, max_num_tiles=1)
        second = Conversation(model, processor, max_num_tiles=1)
        options |= exactly(6)
        return [
            first.ask("What is it?", images=picture(0, 64, 64), **options),
            second.ask("Hello.", **options),
            first.ask("Sure?", **options),
            second.ask("And now?", **options),
        ]

    replies = talk()
    assert replies == talk(**EAGER)
    assert replies[2].reused_tokens > 0
    assert slot_of(model).captures == 1


def test_an_error_during_a_call_leaves_the_graph_fit_for_the_next(model):
    def interrupt(ids, scores):
        if ids.shape[1] == 43:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        logits_of(model, ragged(model), logits_processor=[interrupt])
    assert_equals_eager(model, ragged(model, 20))
    assert slot_of(model).captures == 1


def test_two_models_capture_on_different_streams(model):
    """Even when torch's pool of streams has come round to the first one's again."""
    other = copy.deepcopy(model)
    logits_of(model, ragged(model))
    for _ in range(31):
        torch.cuda.Stream()
    logits_of(other, ragged(other))
    assert slot_of(model).capture_stream(model.device) != slot_of(other).capture_stream(other.device)


def test_rocm_attends_with_a_mask(model, monkeypatch):
    inputs = ragged(model.bfloat16())
    want = logits_of(model, inputs, 2, **EAGER)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert_relatively_close(logits_of(model, inputs, 2), want, 5e-2)


@pytest.mark.parametrize("count", [1, 2])
def test_parse_replays_one_graph_for_a_page_or_a_batch(parse, count):
    for _ in range(2):
        assert_equals_eager(parse, pages(count))
    assert slot_of(parse).captures == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)], ids=str)
def test_parse_checks_its_draft_tokens_on_the_graph(parse, dtype, tolerance):
    inputs = pages(1)
    options = exactly(12) | {"repetition_penalty": 1.3}
    parse_checkpoints.fit_draft_head(parse, inputs, **options, **EAGER)
    output = parse.to(dtype).generate(
        **inputs, **options, use_mtp=True, output_logits=True, return_dict_in_generate=True
    )
    assert 0 < output.draft_stats.accepted < output.draft_stats.drafted
    assert slot_of(parse).captures == 1

    ids = output.sequences[:, :-1]
    text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    want = parse.float()(**{**inputs, **text}, logits_to_keep=12).logits
    assert_relatively_close(torch.stack(output.logits, dim=1), want, tolerance)


@pytest.mark.gpu
def test_graphs_give_their_memory_back():
    model = checkpoints.make_model().cuda()
    reserved = []
    for _ in range(4):
        logits_of(model, ragged(model))
        model.release_cuda_graph()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]
