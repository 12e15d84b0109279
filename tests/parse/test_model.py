"""Parse's `forward` and `generate`: batches, the cache, drafts, loops, limits and the loss."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support import DEVICES, Operations, assert_close, count_calls, parse_checkpoints, picture, scattered_mask
from support.parse_checkpoints import IDS
from transformers import BitsAndBytesConfig, DynamicCache, GenerationConfig, LogitsProcessorList

from nemotron_h_vl import RadioMBartPrefixForCausalLM
from nemotron_h_vl.documents import ModelParser
from nemotron_h_vl.hf.compat import CACHE_NAME
from nemotron_h_vl.parse.processing_nemotron_parse import DEFAULT_PROMPT
from nemotron_h_vl.parse.repetition import LoopBreaker

PAGES = [picture(0, 150, 70), picture(1, 300, 500), picture(2, 20, 9)]
PROMPTS = [DEFAULT_PROMPT, "</s><s><predict_bbox>", DEFAULT_PROMPT + "abc"]
STATIC = {"cache_implementation": "static"}
EVERYTHING = dict.fromkeys(("output_scores", "output_logits", "output_hidden_states", "return_dict_in_generate"), True)


@pytest.fixture
def model():
    model = parse_checkpoints.make_model()
    model.generation_config.max_new_tokens = 10
    return model


@pytest.fixture(scope="module")
def prepare():
    processor = parse_checkpoints.make_processor()
    return lambda images=PAGES[0], text=DEFAULT_PROMPT, **more: processor(images, text, return_tensors="pt", **more)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}, STATIC], ids=str)
def test_a_batch_of_different_pages_and_prompts_equals_each_alone(model, prepare, device, side, options):
    model, options = model.to(device), options | EVERYTHING | parse_checkpoints.PLAIN
    encodings = count_calls(model.encoder.model_encoder)
    together = model.generate(**prepare(PAGES, PROMPTS, padding_side=side).to(device), **options)
    assert len(encodings) == len(PAGES)
    for row, pair in enumerate(zip(PAGES, PROMPTS, strict=True)):
        alone = model.generate(**prepare(*pair).to(device), **options)
        assert together.sequences[row, -10:].tolist() == alone.sequences[0, -10:].tolist()
        assert_close(torch.stack(together.logits).chunk(len(PAGES), dim=1)[row], torch.stack(alone.logits))


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_text_in_pieces_after_a_cache_with_any_mask_equals_the_unmasked_text_at_once(model, prepare, seed):
    ids = torch.randint(4, 2000, (3, 12), generator=torch.Generator().manual_seed(seed))
    mask, pages, cache, pieces = scattered_mask(3, 12, seed), prepare(PAGES, None), None, []
    for start, end in ((0, 4), (4, 5), (5, 12)):
        output = model(ids[:, start:end], mask[:, :end], **({} if start else pages), past_key_values=cache)
        cache = output[CACHE_NAME]
        pieces.append(output.logits)
    for page, row, unmasked, logits in zip(PAGES, ids, mask.bool(), torch.cat(pieces, dim=1), strict=True):
        assert_close(logits[unmasked], model(row[unmasked][None], **prepare(page, None)).logits[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 2}, {"no_repeat_ngram_size": 1}, STATIC], ids=str)
def test_speculative_decoding_change_nothing_but_the_number_of_steps(model, prepare, device, options):
    model, inputs = model.to(device), prepare().to(device)
    options = options | {"max_new_tokens": 40, "repetition_penalty": 1.3}
    torch.manual_seed(0)
    parse_checkpoints.fit_draft_head(model, inputs, **options)
    steps, outputs = count_calls(model.decoder), []
    for use_mtp in (False, True):
        steps.clear()
        torch.manual_seed(0)
        outputs.append(model.generate(**inputs, **options, **EVERYTHING, use_mtp=use_mtp))
    plain, drafted = outputs
    assert plain.draft_stats is None
    assert 0.2 < drafted.draft_stats.acceptance_rate < 0.9
    assert len(steps) == 40 - drafted.draft_stats.accepted
    assert torch.equal(drafted.sequences, plain.sequences)
    for name in ("scores", "logits", "hidden_states"):
        torch.testing.assert_close(drafted[name], plain[name], atol=1e-4, rtol=0)
    last = plain.sequences[:, -1:]
    assert_close(*(model(last, past_key_values=output[CACHE_NAME]).logits for output in outputs))


def test_an_accepted_draft_is_not_returned_past_the_end(model, prepare):
    parse_checkpoints.fit_draft_head(model, inputs := prepare(), **parse_checkpoints.PLAIN)
    whole = model.generate(**inputs, **parse_checkpoints.PLAIN, use_mtp=False)[0].tolist()
    for token in whole[6:]:
        stopped = model.generate(**inputs, **parse_checkpoints.PLAIN, use_mtp=True, eos_token_id=token)
        assert stopped[0].tolist() == whole[: whole.index(token, 6) + 1]


@pytest.mark.parametrize(
    ("pages", "options", "need"),
    [(2, {}, "one page"), (1, {"num_beams": 2}, "one beam"), (1, {"use_cache": False}, "the cache")],
)
def test_speculative_decoding_are_the_default_where_they_can_be_and_an_error_where_asked_in_vain(
    model, prepare, pages, options, need
):
    assert model.generate(**prepare(), return_dict_in_generate=True).draft_stats.drafted == 8
    assert model.generate(**prepare(PAGES[:pages]), **options, return_dict_in_generate=True).draft_stats is None
    with pytest.raises(ValueError, match=f"use_mtp=True needs {need}"):
        model.generate(**prepare(PAGES[:pages]), **options, use_mtp=True)


def test_a_checkpoint_without_the_head(prepare):
    config = parse_checkpoints.make_config()
    config.num_extra_heads = 0
    model = parse_checkpoints.make_model(config)
    assert model.generate(**prepare(), max_new_tokens=3, return_dict_in_generate=True).draft_stats is None
    with pytest.raises(ValueError, match="has the draft head"):
        model.generate(**prepare(), use_mtp=True)
    with pytest.raises(ValueError, match="no draft head"):
        ModelParser(model, parse_checkpoints.make_processor(), use_mtp=True)


@pytest.mark.parametrize("wanted", [False, True])
def test_use_mtp_may_come_from_a_generation_config(model, prepare, wanted):
    model.double() if wanted else model.float()  # in which the default is the other way
    settings = GenerationConfig(use_mtp=wanted, return_dict_in_generate=True, max_new_tokens=4)
    given = model.generate(**prepare(), generation_config=settings)
    model.generation_config = settings
    assert [each.draft_stats is not None for each in (given, model.generate(**prepare()))] == [wanted] * 2


def test_a_parser_has_its_processors_limits_unless_a_call_gives_others(model):
    (processor := parse_checkpoints.make_processor()).image_processor.max_image_pixels = 100
    parser = ModelParser(model, processor)
    with pytest.raises(ValueError, match="the limit is 100"):
        parser.parse(PAGES[0])
    assert next(parser.iter_pages(PAGES[0], max_image_pixels=10**6)).error is None


def test_each_page_stops_at_the_end_of_its_own_context(model, prepare):
    model.config.max_sequence_length, rows = 60, [16, 49, 2]
    inputs = prepare(PAGES, PROMPTS)
    written = model.generate(**inputs, max_new_tokens=100)[:, inputs.input_ids.shape[1] :]
    assert ((written != 1).sum(dim=1) + inputs.attention_mask.sum(dim=1) + torch.tensor(rows)).tolist() == [60] * 3
    with pytest.raises(ValueError, match="take 61 positions, and the model's context is 60"):
        model(**prepare(PAGES[1], "x" * 12))


def test_a_page_that_fills_the_context_is_refused_by_generate(model, prepare):
    model.config.max_sequence_length = 55
    with pytest.raises(ValueError, match="no room"):
        model.generate(**prepare(PAGES[1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pixel_values": None}, "needs a page"),
        ({"input_ids": None}, "text="),
        ({"content_sizes": None}, "need image_sizes and content_sizes"),
        ({"image_sizes": torch.tensor([[80, 128]])}, "are not the patches"),
        ({"content_sizes": torch.tensor([[150, 70]])}, "are not the patches"),
        ({"image_sizes": torch.tensor([[80, 192]] * 2)}, "1 prompt.* and 2 page"),
        ({"output_attentions": True}, "attention weights"),
        ({"mtp_loss_weight": -1}, "above 0"),
        ({"past_key_values": DynamicCache()}, "cache"),
    ],
)
def test_wrong_inputs_are_named(model, prepare, change, message):
    for call in (model, model.generate):
        with pytest.raises((TypeError, ValueError), match=message):
            call(**{**prepare(), **change})


@pytest.mark.parametrize(
    "option",
    [
        {"cache_implementation": "offloaded"},
        {"prompt_lookup_num_tokens": 3},
        {"prefill_chunk_size": 2},
        {"guidance_scale": 2},
    ],
    ids=str,
)
def test_unsupported_decoding_is_refused(model, prepare, option):
    with pytest.raises(ValueError, match="Parse does not support"):
        model.generate(**prepare(), **option)


def is_forced(written):
    """After each token, whether an x token must follow: once in a block, at its first loop."""
    forced, block, is_resting = [], [], False
    for token in written:
        block, is_resting = ([], False) if token == IDS["<class_Text>"] else ([*block, token], is_resting)
        loops = any(block[-11 * size :] == block[-size:] * 11 for size in range(1, 6)) and len(block) > 10
        forced.append(loops and not is_resting)
        is_resting |= loops
    return forced


@pytest.mark.parametrize("seed", range(5))
def test_the_loop_breaker_forces_one_x_token_in_a_looping_block(seed):
    rng, written = random.Random(seed), []
    for _ in range(12):
        written += rng.choices(range(10, 14), k=rng.randint(1, 6)) * rng.choice([1, 10, 11, 13])
        written += [IDS["<class_Text>"]] * rng.randint(0, 1)
    breaker, scores = LoopBreaker(IDS["<class_Text>"], 30), torch.zeros(2, len(IDS))
    x_tokens = [i for token, i in IDS.items() if token.startswith("<x_")]
    expected = is_forced(written)
    assert any(expected)
    for end, forced in enumerate(expected, 1):
        ids = torch.tensor([range(30 + end), [10] * 30 + written[:end]])
        other, own = breaker(ids, scores).isfinite()
        assert other.all()
        assert own.nonzero()[:, 0].tolist() == x_tokens if forced else own.all()


@pytest.mark.parametrize("use_mtp", [False, True])
def test_break_loops_in_generate(model, prepare, use_mtp):
    stuck = LogitsProcessorList([lambda _, scores: scores.index_fill(1, torch.tensor([50]), 1e3)])
    options = {"logits_processor": stuck, "max_new_tokens": 30, "use_mtp": use_mtp} | parse_checkpoints.PLAIN
    assert model.generate(**prepare(), **options)[0, 6:].tolist() == [50] * 30
    written = model.generate(**prepare(), **options, break_loops=True)[0, 6:].tolist()
    assert IDS["<x_0.0>"] <= written.pop(11) < IDS["<y_0.0>"]
    assert written == [50] * 29
    model.generation_config.break_loops = True
    assert model.generate(**prepare(), **options)[0, 17] != 50


@pytest.mark.parametrize("weight", [0.0, 0.3])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_loss_and_gradients_of_a_batch_are_those_of_plain_cross_entropy(prepare, weight, side, checkpointing):
    model = parse_checkpoints.make_model(parse_checkpoints.make_config(dropout=0.0))
    plain, sums, texts = copy.deepcopy(model), [], [prompt + "an answer</s>" for prompt in PROMPTS]
    for pair in zip(PAGES, texts, strict=True):
        output = plain(**(inputs := prepare(*pair)), output_hidden_states=True)
        ids, states, table, decoder = (
            inputs.input_ids[0],
            output.hidden_states[-1][0],
            plain.lm_head.weight,
            plain.decoder,
        )
        guesses = decoder.extra_heads[0](states[:-2] + decoder.extra_proj[0](table[ids[1:-1]] * 128**0.5)) @ table.T
        main, draft = (
            F.cross_entropy(*each, reduction="sum") for each in ((output.logits[0, :-1], ids[1:]), (guesses, ids[2:]))
        )
        sums.append(main + weight * draft if weight else main)

    inputs = prepare(PAGES, texts, padding_side=side)
    (expected := sum(sums) / (inputs.attention_mask.sum() - len(PAGES))).backward()
    if checkpointing:
        model.gradient_checkpointing_enable()
    output = model.train()(**inputs, labels=inputs.input_ids, mtp_loss_weight=weight)
    output.loss.backward()
    assert output.logits is None
    assert_close(output.loss, expected)
    ours, theirs = ({name: each.grad for name, each in one.named_parameters()} for one in (model, plain))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert sum(gradient is None for gradient in ours.values()) == (0 if weight else 4)
    share = model(**inputs, labels=inputs.input_ids, mtp_loss_weight=weight, num_items_in_batch=1000).loss
    assert_close(share, sum(sums) / 1000)


def test_bfloat16_and_8_bits_stay_close(model, prepare, tmp_path):
    pytest.importorskip("bitsandbytes")
    model.save_pretrained(tmp_path)
    expected = model(**prepare()).logits.flatten()
    for options in ({"dtype": torch.bfloat16}, {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}):
        loaded = RadioMBartPrefixForCausalLM.from_pretrained(tmp_path, **options)
        with torch.no_grad():
            assert F.cosine_similarity(loaded(**prepare()).logits.flatten(), expected, dim=0) > 0.99
        assert loaded.generate(**prepare(), use_mtp=True).shape == (1, 16)


def test_a_new_model_has_every_tensor_initialised():
    torch.use_deterministic_algorithms(True)  # fills torch.empty with NaN
    try:
        model = RadioMBartPrefixForCausalLM(parse_checkpoints.make_config())
    finally:
        torch.use_deterministic_algorithms(False)
    assert [name for name, tensor in model.state_dict().items() if not tensor.isfinite().all()] == []


def test_the_choice_of_attention_reaches_the_decoder(model, prepare):
    want = model(**prepare()).logits
    model.set_attn_implementation("eager")
    with Operations() as operations:
        assert_close(model(**prepare()).logits, want)
    assert not any("scaled_dot_product" in str(function) for function, _ in operations.calls)
