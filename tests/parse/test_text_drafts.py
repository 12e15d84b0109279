"""Draft tokens from a page's own text: they save steps, and change nothing else."""

import random

import pytest
import torch
from support import assert_close, count_calls, parse_checkpoints, picture

from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.parse.text_drafts import TextLookup, as_running_text

TOKENS = 48
DECODING = {"max_new_tokens": TOKENS, "repetition_penalty": 1.3, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(scope="module")
def inputs():
    processor = parse_checkpoints.make_processor()
    return processor(picture(0, 150, 70), processor.default_prompt, return_tensors="pt")


@pytest.fixture(scope="module")
def model(inputs):
    model = parse_checkpoints.make_model()
    parse_checkpoints.fit_draft_head(model, inputs, max_new_tokens=TOKENS, repetition_penalty=1.3)
    return model


@pytest.fixture(scope="module")
def plain(model, inputs):
    return model.generate(**inputs, **DECODING, use_mtp=False)


def answer_of(output):
    return output.sequences[0, -TOKENS:].tolist()


def damaged(ids, seed):
    """With its halves swapped, and a few tokens changed, lost or added."""
    rng = random.Random(seed)
    ids = ids[len(ids) // 2 :] + ids[: len(ids) // 2]
    for _ in range(3):
        place = rng.randrange(len(ids))
        ids[place : place + rng.randint(0, 2)] = rng.choices(range(4, 200), k=rng.randint(0, 2))
    return ids


@pytest.mark.parametrize(
    ("seed", "options"),
    list(enumerate([{}, {"use_mtp": False}, {"cache_implementation": "static"}, {"num_draft_tokens": 9}])),
    ids=str,
)
def test_a_text_that_differs_saves_steps_and_changes_nothing(model, inputs, plain, seed, options):
    drafted = model.generate(**inputs, **DECODING, **options, draft_ids=damaged(answer_of(plain), seed))
    assert answer_of(drafted) == answer_of(plain)
    assert_close(torch.stack(drafted.logits), torch.stack(plain.logits))
    stats = drafted.draft_stats
    assert stats.steps + stats.accepted == TOKENS - 1
    assert stats.tokens_per_step > 2
    assert stats.accepted < stats.drafted
    last = plain.sequences[:, -1:]
    whole = model(plain.sequences, **{name: inputs[name] for name in ("pixel_values", "image_sizes", "content_sizes")})
    assert_close(model(last, past_key_values=drafted[CACHE_NAME]).logits, whole.logits[:, -1:])


def test_the_steps_replay_one_cuda_graph(cuda, inputs, plain):
    model = parse_checkpoints.make_model().cuda()
    on_gpu = {name: tensor.cuda() for name, tensor in inputs.items()}
    for text in (answer_of(plain), []):
        drafted = model.generate(**on_gpu, **DECODING | {"max_new_tokens": 16}, draft_ids=text, use_mtp=True)
        assert drafted.sequences[0, -16:-1].tolist() == answer_of(plain)[:15]  # the last is the forced end
        assert (drafted.draft_stats.accepted > 6) == bool(text)
    assert model.decoder.graph_slot.captures == 1


def test_a_wrong_text_adds_no_work(inputs):
    """Both texts have the same few tokens, so that short matches abound."""
    model, rng = parse_checkpoints.make_model(), random.Random(0)
    answer = iter(rng.choices(range(10, 40), k=150))
    options = {"logits_processor": [lambda _, scores: scores.index_fill(1, torch.tensor([next(answer)]), 1e3)]}
    steps = count_calls(model.decoder)
    wrong = rng.choices(range(10, 40), k=1000)
    output = model.generate(**inputs, **options, **DECODING | {"max_new_tokens": 150}, draft_ids=wrong, use_mtp=False)
    assert output.draft_stats.drafted == 0
    assert len(steps) == 150 - output.draft_stats.accepted


def test_the_lookup_keeps_its_place_among_repeats_and_regains_trust():
    rows = [[1, 2, number] for number in range(10, 20)]
    lookup = TextLookup([token for row in rows for token in row])
    for token in range(100, 140):
        lookup.add(token)
    assert not lookup.is_reliable
    for row in rows:
        for token in (99, *row[:2]):  # markup, and the start that all rows share
            lookup.add(token)
        assert lookup.following(lookup.match, 1) == row[2:]
        lookup.add(row[2])
    assert lookup.is_reliable


def test_typesetting_is_taken_out_of_the_text():
    typeset = "The \ufb01rst exam-\r\nple of non-\nEuropean hy\x02phens, soft\ufffe\r\nly\r\n 1-\n2 这是\r\n一句\ud800"
    assert as_running_text(typeset) == "The first example of non- European hyphens, softly 1- 2 这是一句"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draft_ids": "text"}, "processor.draft_ids"),
        ({"draft_ids": [10**6]}, "processor.draft_ids"),
        ({"draft_ids": [5], "num_beams": 2}, "one beam"),
        ({"draft_ids": [5], "num_draft_tokens": 0}, "num_draft_tokens"),
        ({"num_draft_tokens": 3}, "needs draft_ids"),
    ],
)
def test_wrong_options_are_named(model, inputs, options, message):
    with pytest.raises(ValueError, match=message):
        model.generate(**inputs, **options)
