"""`generate`, held to plain loops over uncached forward passes and to each row alone."""

import pytest
import torch
from support import assert_close, picture, text_ids
from transformers import AutoModelForCausalLM, CompileConfig, TextIteratorStreamer

from nemotron_h_vl.hf.compat import CACHE_NAME

PROMPTS = ["Only some text, and longer than most.", "Two: <image> and <image>.", "<image>?"]
IMAGES = [[], [picture(1, 130, 60), picture(2, 64, 64)], [picture(3, 50, 160)]]
STATIC = {"cache_implementation": "static"}
WITH_LOGITS = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}


def each_alone(processor):
    return [processor(images, prompt, return_tensors="pt") for images, prompt in zip(IMAGES, PROMPTS, strict=True)]


def batch_of(processor, padding):
    inputs = processor(IMAGES, PROMPTS, padding_side="right" if padding == "right" else "left", return_tensors="pt")
    if padding == "inside":  # a gap in the middle of every row, which splits an image, and one at the end
        for name in ("input_ids", "attention_mask"):
            gap = torch.zeros(3, 2, dtype=torch.long)
            inputs[name] = torch.cat([inputs[name][:, :-9], gap, inputs[name][:, -9:], gap], dim=1)
    return inputs


@torch.no_grad()
def uncached_logits(model, inputs, new_tokens):
    """The logits from which each of `new_tokens` was chosen, for one row."""
    ids = torch.cat([inputs.input_ids, new_tokens[None, :-1]], dim=1)
    return model(ids, pixel_values=inputs.get("pixel_values"), use_cache=False).logits[0, -len(new_tokens) :]


@pytest.mark.parametrize("padding", ["left", "right", "inside"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_cache": False},
        {"prefill_chunk_size": 1},
        {"prefill_chunk_size": 7},
        {"do_sample": True},
        STATIC,
        STATIC | {"prefill_chunk_size": 1},
    ],
    ids=str,
)
def test_each_row_of_a_mixed_batch_equals_that_row_alone(model, processor, padding, options):
    torch.manual_seed(0)
    inputs = batch_of(processor, padding)
    output = model.generate(**inputs, **WITH_LOGITS, **options, suppress_tokens=list(range(10)))
    assert torch.equal(output.sequences[:, :-6], inputs.input_ids)
    for row, alone in enumerate(each_alone(processor)):
        want = uncached_logits(model, alone, output.sequences[row, -6:])
        assert_close(torch.stack(output.logits)[:, row], want)
        assert options.get("do_sample") or torch.equal(output.sequences[row, -6:], want.argmax(-1))


@pytest.mark.parametrize("padding", ["left", "right", "inside"])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_beams_of_a_mixed_batch_equal_uncached_beams_of_each_row(model, processor, padding, kind):
    options = {"num_beams": 3, "num_return_sequences": 2, "output_scores": True, **WITH_LOGITS}
    got = model.generate(**batch_of(processor, padding), **options, cache_implementation=kind)
    want = [model.generate(**alone, **options, use_cache=False) for alone in each_alone(processor)]
    assert torch.equal(got.sequences[:, -6:], torch.cat([each.sequences[:, -6:] for each in want]))
    assert_close(got.sequences_scores, torch.cat([each.sequences_scores for each in want]))


def test_several_samples_each_see_their_own_images_and_the_vision_encoder_runs_once(model, processor):
    torch.manual_seed(0)
    inputs, tiles = batch_of(processor, "left"), []
    hook = model.vision_model.register_forward_pre_hook(lambda _, args: tiles.append(len(args[0])))
    options = {"do_sample": True, "num_return_sequences": 2, "suppress_tokens": list(range(10))}
    output = model.generate(**inputs, **options, **WITH_LOGITS)
    hook.remove()
    assert tiles == [len(inputs.pixel_values)]
    assert not torch.equal(output.sequences[0], output.sequences[1])
    for row, sequence in enumerate(output.sequences):
        want = uncached_logits(model, each_alone(processor)[row // 2], sequence[-6:])
        assert_close(torch.stack(output.logits)[:, row], want)


def test_the_prompt_is_fed_once_and_only_the_last_position_gets_logits(model, processor):
    inputs, stack, head = each_alone(processor)[1], [], []
    language = model.language_model
    language.backbone.layers[0].register_forward_pre_hook(lambda _, args: stack.append(args[0].shape[1]))
    language.lm_head.register_forward_pre_hook(lambda _, args: head.append(args[0].shape[1]))
    model.generate(**inputs, max_new_tokens=4)
    assert (stack, head) == ([inputs.input_ids.shape[1], 1, 1, 1], [1, 1, 1, 1])


def test_streamer_stop_strings_and_end_of_turn(model, processor):
    inputs, tokenizer = each_alone(processor)[2], processor.tokenizer
    letters = set(tokenizer.encode("abcdefghijklmnopqrstuvwxyz"))
    options = {"max_new_tokens": 12, "suppress_tokens": sorted(set(range(len(tokenizer))) - letters)}
    streamer, start = TextIteratorStreamer(tokenizer, skip_prompt=True), inputs.input_ids.shape[1]
    tokens = model.generate(**inputs, **options, streamer=streamer)[0, start:].tolist()
    text = "".join(streamer)
    assert (text, len(text)) == (tokenizer.decode(tokens), 12)

    stopped = model.generate(**inputs, **options, stop_strings=[text[4:7]], tokenizer=tokenizer)
    assert tokenizer.decode(stopped[0, start:]) == text[: text.index(text[4:7]) + 3]
    ended = model.generate(**inputs, max_new_tokens=12, sequence_bias=[[[tokenizer.eos_token_id], 100.0]])
    assert ended[0, start:].tolist() == [tokenizer.eos_token_id]


@pytest.mark.parametrize("use_cache", [True, False])
def test_an_image_token_that_the_model_emits_is_just_a_token(model, processor, use_cache):
    bias = [[[processor.image_token_id], 100.0]]
    output = model.generate(**each_alone(processor)[2], max_new_tokens=3, sequence_bias=bias, use_cache=use_cache)
    assert output[0, -3:].tolist() == [processor.image_token_id] * 3


@pytest.mark.parametrize("name", ["past_key_values", "cache"])
@pytest.mark.parametrize("pixels", ["all", "new"])
def test_a_returned_cache_continues_a_batch(model, processor, name, pixels):
    first = processor([IMAGES[2], []], ["<image> one", "two"], return_tensors="pt")
    second = processor([[], IMAGES[1]], ["three", "<image><image>"], return_tensors="pt")
    turn = model.generate(**first, **WITH_LOGITS)
    mask = torch.cat([first.attention_mask, torch.ones(2, 6, dtype=torch.long), second.attention_mask], dim=1)
    whole = {"input_ids": torch.cat([turn.sequences, second.input_ids], dim=1), "attention_mask": mask, **WITH_LOGITS}
    both = torch.cat([first.pixel_values, second.pixel_values])
    want = model.generate(**whole, pixel_values=both)
    given = {"pixel_values": both if pixels == "all" else second.pixel_values, name: turn[CACHE_NAME]}
    assert_close(torch.stack(model.generate(**whole, **given).logits), torch.stack(want.logits))
    with pytest.raises(ValueError, match="Pass the whole sequence"):
        model.generate(**second, **{name: turn[CACHE_NAME]}, max_new_tokens=1)


def test_every_way_of_passing_the_prompt_agrees(model, processor):
    inputs, ids, short = each_alone(processor)[2], text_ids(1, 9), {"max_new_tokens": 4}
    want = model.generate(**inputs, **short)
    assert torch.equal(
        model.generate(inputs.pixel_values, None, inputs.input_ids, inputs.attention_mask, **short), want
    )
    assert torch.equal(model.generate(inputs.input_ids, pixel_values=inputs.pixel_values, **short), want)
    want = model.generate(input_ids=ids, **short)
    assert torch.equal(model.generate(inputs=ids, **short), want)
    assert torch.equal(model.language_model.generate(ids, **short), want)
    assert torch.equal(model.generate(inputs_embeds=model.get_input_embeddings()(ids), **short), want[:, 9:])


def test_the_last_hidden_state_gives_the_logits(model, processor):
    output = model.generate(**batch_of(processor, "right"), **WITH_LOGITS, output_hidden_states=True)
    last = torch.stack([step[-1][:, -1] for step in output.hidden_states])
    assert_close(last @ model.get_output_embeddings().weight.T, torch.stack(output.logits))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_implementation": "offloaded"}, "'offloaded' is not supported"),
        ({"compile_config": CompileConfig()}, "needs cache_implementation='static'"),
        (STATIC | {"use_cache": False}, "use_cache=False rules out"),
        (STATIC | {"output_attentions": True}, "output_attentions does not work"),
        ({"max_num_tiles": 3}, "max_num_tiles"),
    ],
)
def test_unsupported_options_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        model.generate(text_ids(1, 5), max_new_tokens=2, **options)


@pytest.mark.parametrize(
    "device_map",
    [
        "auto",
        {"vision_model": "disk", "mlp1": "cpu", "language_model": "disk"},
        {"vision_model": "cpu", "mlp1": "disk", "language_model.lm_head": "cpu", "language_model.backbone": "disk"},
        pytest.param({"vision_model": 0, "mlp1": "cpu", "language_model": "disk"}, marks=pytest.mark.gpu),
        pytest.param({"vision_model": "cpu", "mlp1": 0, "language_model": 0}, marks=pytest.mark.gpu),
    ],
)
def test_device_map_and_disk_offload(model, processor, published, tmp_path, device_map):
    placed = AutoModelForCausalLM.from_pretrained(published, device_map=device_map, offload_folder=tmp_path)
    assert device_map == "auto" or any(parameter.is_meta for parameter in placed.parameters())
    inputs = batch_of(processor, "left")
    got, want = (torch.stack(each.generate(**inputs, **WITH_LOGITS).logits) for each in (placed, model))
    assert_close(got, want)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.3), (torch.float16, 0.05), (torch.float64, 1e-4)])
def test_casting_after_loading_equals_loading_in_that_dtype(model, processor, published, dtype, tolerance):
    inputs = batch_of(processor, "left")
    exact = model.generate(**inputs, **WITH_LOGITS).logits
    cast = AutoModelForCausalLM.from_pretrained(published).to(dtype).generate(**inputs, **WITH_LOGITS).logits
    loaded = AutoModelForCausalLM.from_pretrained(published, dtype=dtype).generate(**inputs, **WITH_LOGITS).logits
    assert torch.equal(torch.stack(cast), torch.stack(loaded))
    assert_close(cast[0], exact[0], tolerance)
