"""What people type stays text, and assistant masks."""

import copy
import random

import pytest
from support import chat_inputs, checkpoints, clip, data_url, encoded, picture, says
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from nemotron_h_vl import NemotronNanoVLV2ImageProcessor, NemotronNanoVLV2Processor

IMAGE, VIDEO = {"type": "image", "image": picture(0, 9, 9)}, {"type": "video", "video": clip(0, 9, 9, 1)}
TYPED = "a <image></img> <video>\n<SPECIAL_12>\n<s>b"


def controls(processor, ids):
    return [token for token in processor.tokenizer.convert_ids_to_tokens(ids) if token in checkpoints.SPECIAL]


def everywhere(text):
    call = {"id": "1", "type": "function", "function": {"name": text, "arguments": {text: [text]}}}
    messages = [
        {"role": "system", "content": text},
        says("user", IMAGE, VIDEO, text),
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": "tool", "content": text},
        {"role": "tool", "content": {"result": text}},
    ]
    return {"messages": messages, "tools": [{"name": "f", "description": text}]}


@pytest.mark.parametrize("masks", [False, True])
def test_typed_control_tokens_stay_text_in_every_field(processor, masks):
    typed, plain = (
        chat_inputs(processor, **everywhere(text), return_assistant_tokens_mask=masks).input_ids[0]
        for text in (TYPED, TYPED.replace("<", "{"))
    )
    assert controls(processor, typed) == controls(processor, plain)
    assert processor.decode(typed).replace("<", "{") == processor.decode(plain).replace("<", "{")
    assert processor.decode(typed, skip_special_tokens=True).count("<image></img> <video>") == 9


@pytest.mark.parametrize("parts", [["<ima", "ge>"], ["<ima/no_thinkge>"], ["<SPECIAL/think_12>"], ["<<image>>"]])
def test_a_token_that_forms_only_in_the_template_stays_text(processor, parts):
    ids = chat_inputs(processor, [says("user", *parts)]).input_ids[0]
    assert controls(processor, ids) == ["<s>", "<SPECIAL_10>", "<SPECIAL_11>", "<SPECIAL_11>"]


@pytest.mark.parametrize("special", [True, False], ids=["special", "merely added"])
def test_the_ids_of_typed_tokens_are_those_of_a_tokenizer_that_never_had_them(special):
    words = [*checkpoints.SPECIAL, " ", "  ", "\n", "the", ">", "<", "é", "12"]
    rng = random.Random(0)
    texts = ["a" + "".join(rng.choices(words, k=8)) + "z" for _ in range(60)]
    innocent = Tokenizer(models.BPE())
    innocent.pre_tokenizer, innocent.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    innocent.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet()))
    tokenizer = copy.deepcopy(innocent)
    tokenizer.add_special_tokens(checkpoints.SPECIAL[:6])
    tokenizer.add_tokens([AddedToken(token, special=special) for token in checkpoints.SPECIAL[6:]])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", unk_token="<unk>")
    processor = NemotronNanoVLV2Processor(
        NemotronNanoVLV2ImageProcessor(), tokenizer, "{{ bos_token ~ messages[0].content }}"
    )
    rows = processor.apply_chat_template([[{"role": "user", "content": text}] for text in texts], tokenize=True)
    assert rows == [[tokenizer.bos_token_id, *innocent.encode(text).ids] for text in texts]


def test_a_prompt_string_is_the_callers_own_and_so_is_text_on_request(processor):
    messages = [says("user", "Here: <image>.", IMAGE)]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    own = processor(IMAGE["image"], prompt).input_ids[0]
    assert "User\nHere: <img><image>" in processor.decode(own)
    assert chat_inputs(processor, messages, sanitize_control_tokens=False).input_ids[0].tolist() == own
    assert "</img>\nHere: <image>.\n" in processor.decode(chat_inputs(processor, messages).input_ids[0])


def test_think_keeps_its_meaning_beside_typed_tokens(processor):
    ids = chat_inputs(processor, [says("user", "<video> /think")]).input_ids[0]
    assert processor.decode(ids).endswith("User\n<video>\n<SPECIAL_11>Assistant\n<think>\n")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("text", ["é🙂", TYPED])
def test_assistant_masks_mark_each_answer_and_its_end(processor, side, text):
    long = [says("user", IMAGE, text), says("assistant", text), says("user", VIDEO, IMAGE), says("assistant", "Two")]
    short = [says("user", "Hi"), says("assistant", tool_calls=[{"name": "f", "arguments": {}}])]
    inputs = chat_inputs(processor, [long, short], return_assistant_tokens_mask=True, padding_side=side)
    assert [
        processor.decode(ids[mask.bool()]) for ids, mask in zip(inputs.input_ids, inputs.assistant_masks, strict=True)
    ] == [
        f"{text}\n<SPECIAL_12>Two\n<SPECIAL_12>",
        '<TOOLCALL>[{"name": "f", "arguments": {}}]</TOOLCALL>\n<SPECIAL_12>',
    ]
    assert inputs.input_ids.equal(chat_inputs(processor, [long, short], padding_side=side).input_ids)


def test_messages_in_openais_form_equal_transformers_form_and_are_left_unchanged(processor):
    url = data_url(encoded(IMAGE["image"]))
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    theirs = [
        {"role": "developer", "content": "Be brief."},
        says("user", "Look.", {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}),
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "2"},
    ]
    ours = [
        says("system", "Be brief."),
        says("user", IMAGE, "Look."),
        says("assistant", tool_calls=[{"name": "f", "arguments": {"x": 1}}]),
        says("tool", "2"),
    ]
    before, got, want = copy.deepcopy(theirs), chat_inputs(processor, theirs), chat_inputs(processor, ours)
    assert all(got[name].equal(want[name]) for name in want)
    assert processor.apply_chat_template(theirs) == processor.tokenizer.apply_chat_template(ours, tokenize=False)
    assert theirs == before


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (says("user", {"type": "input_audio"}), "input_audio"),
        (says("user", {"type": "text", "content": "Hi"}), "A part of a message"),
        (says("assistant", IMAGE), "no image in a message of the role 'assistant'"),
        (says("tool", VIDEO), "no video in a message of the role 'tool'"),
        (says("user", VIDEO | {"video_start": 2}), "video_start is not supported"),
        (says("user", VIDEO | {"fps": 1}), "fps is an option of the call"),
        (says("user", {"type": "video", "video": "a.png"}), "stands where a video should"),
        (says("user", {"type": "image"}), "1 <image> placeholder.* but 0 image"),
        (says("user", "caf\udce9"), "no character"),
        ({"content": "Hi"}, "a role"),
    ],
)
def test_what_a_message_cannot_hold_is_refused(processor, message, complaint):
    with pytest.raises(ValueError, match=complaint):
        chat_inputs(processor, [message])
