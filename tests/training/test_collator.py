"""`ChatCollator`: what is labelled, and that training sees what generation will."""

import datasets
import pytest
import torch
from support import assert_close, chat_inputs, chat_rows, picture, says
from transformers import AutoProcessor

from nemotron_h_vl import ChatCollator, demo

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def labelled(processor, labels):
    """The text of each run of labels."""
    sizes = (labels != -100).unique_consecutive(return_counts=True)[1].tolist()
    return [processor.decode(run) for run in labels.split(sizes) if run[0] != -100]


@pytest.mark.parametrize("packed", [False, True])
def test_exactly_the_answers_are_labelled(processor, packed):
    rows = chat_rows()
    batch = ChatCollator(processor, packed=packed)(rows)
    answers = [
        message["content"][0]["text"] for row in rows for message in row["messages"] if message["role"] == "assistant"
    ]
    assert labelled(processor, batch["labels"].flatten()) == [f"{answer}\n<SPECIAL_12>" for answer in answers]
    assert ((batch["labels"] == batch["input_ids"]) | (batch["labels"] == -100)).all()


@pytest.mark.parametrize(
    ("answer", "flag", "target"),
    [
        ({"content": "(Red)"}, "", "(Red)"),
        ({"content": "<think></think>Red"}, "", "Red"),
        ({"content": "<think>\nHm.\n</think>\n\nRed"}, " /think", "Hm.\n</think>\n\nRed"),
        ({"content": "Hm.</think>Red </think> too"}, " /think", "Hm.\n</think>\n\nRed </think> too"),
        ({"content": "Red", "reasoning_content": "Hm."}, " /think", "Hm.\n</think>\n\nRed"),
        ({"content": None, "tool_calls": [CALL]}, "", '<TOOLCALL>[{"name": "add", "arguments": {"a": 1}}]</TOOLCALL>'),
    ],
)
def test_an_answer_follows_the_very_ids_of_the_generation_prompt(processor, answer, flag, target):
    question = says("user", {"type": "image", "image": picture(0, 90, 40)}, "Which?" + flag)
    batch, prompt = (
        ChatCollator(processor)([{"messages": [question, {"role": "assistant", **answer}]}]),
        chat_inputs(processor, [question]),
    )
    start = int((batch["labels"][0] != -100).nonzero()[0])
    assert torch.equal(batch["input_ids"][:, :start], prompt.input_ids)
    assert labelled(processor, batch["labels"][0]) == [f"{target}\n<SPECIAL_12>"]


def test_no_token_joins_the_prompt_to_the_answer():
    processor = AutoProcessor.from_pretrained(demo.CHECKPOINT)
    question, tokenizer = says("user", "Which?"), processor.tokenizer
    prompt = chat_inputs(processor, [question]).input_ids[0].tolist()
    assert (
        tokenizer.encode("<think></think></", add_special_tokens=False)[-2:]
        != [prompt[-1], *tokenizer.encode("</")][-2:]
    )
    ids = ChatCollator(processor)([{"messages": [question, says("assistant", "</")]}])["input_ids"][0].tolist()
    assert ids[: len(prompt)] == prompt


@torch.no_grad()
@pytest.mark.parametrize("rate", [0, 0.6])
def test_padded_and_packed_batches_have_the_loss_of_their_rows(model, processor, rate):
    def total(rows, **options):
        return model.train()(
            **ChatCollator(processor, video_pruning_rate=rate, **options)(rows), num_items_in_batch=100
        ).loss

    rows = chat_rows()
    want = sum(total([row]) for row in rows)
    assert_close(total(rows), want)
    assert_close(total(rows, packed=True), want)
    unpruned = model.eval()(**ChatCollator(processor)(rows), num_items_in_batch=100).loss
    assert ((unpruned - want).abs() > 1e-3) == bool(rate)


def test_media_in_columns_and_rows_from_datasets_equal_media_in_messages(processor, tmp_path):
    one, two, answer = picture(0, 90, 40), picture(1, 64, 64), says("assistant", "Two.")
    for name, image in (("one", one), ("two", two)):
        image.save(tmp_path / f"{name}.png")
    in_place = [
        says(
            "user", *({"type": "image", "image": str(tmp_path / f"{name}.png")} for name in ("one", "two")), "How many?"
        ),
        answer,
    ]
    empty = [says("user", {"type": "image"}, {"type": "image"}, "How many?"), answer]
    numbered = [says("user", *({"type": "image", "index": index} for index in (0, 1)), "How many?"), answer]
    plain = [{"role": "user", "content": "How many?"}, {"role": "assistant", "content": "Two."}]
    collate = ChatCollator(processor, max_num_tiles=2)
    want = collate([{"messages": in_place}])
    assert want["num_patches"].tolist() == [3, 1]
    for row in (
        {"messages": in_place},
        {"messages": empty, "images": [one, two]},
        {"messages": plain, "images": [one, two]},
        {"messages": numbered, "images": [one, two]},
    ):
        for form in (row, row, datasets.Dataset.from_list([row])[0]):  # twice, since it must not be changed
            torch.testing.assert_close(collate([form]), want)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [says("user", "x" * 200), says("assistant", "Long.")]}, "tokens, and max_length is 100"),
        ({"messages": [says("user", "Hello?")]}, "no answer"),
        ({"messages": [says("user", "Hello?"), says("assistant", "Hm.</think> ")]}, "an empty one"),
        ({"messages": [says("user", {"type": "image", "image": "gone.png"}), says("assistant", "A.")]}, "gone.png"),
        ({"messages": [says("user", {"type": "image"}), says("assistant", "A.")]}, "1 image part.* and its columns 0"),
        ({"messages": [says("robot", "Hello?"), says("assistant", "A.")]}, "Unknown role"),
        ({}, "remove_unused_columns=False"),
    ],
)
def test_a_bad_row_is_named(processor, row, message):
    collate, good = ChatCollator(processor, max_length=100), {"messages": [says("user", "A?"), says("assistant", "B.")]}
    with pytest.raises(ValueError, match=f"(?s)^Row 1 of the batch, .* cannot be used: .*{message}"):
        collate([good, row])
    with pytest.raises(ValueError, match=r"^The row train.jsonl:7 cannot be used"):
        collate([good, row | {"id": "train.jsonl:7"}])


def test_nulls_that_a_dataset_adds_to_tool_calls_are_not_learned(processor):
    def rows(*arguments):
        calls = [{"type": "function", "function": {"name": "f", "arguments": each}} for each in arguments]
        return [{"messages": [says("user", "A?"), {"role": "assistant", "tool_calls": [call]}]} for call in calls]

    with pytest.raises(ValueError, match="as a JSON string"):
        ChatCollator(processor)(rows({"a": 1, "b": None}))
    batch = ChatCollator(processor)([datasets.Dataset.from_list(rows('{"a": null}', '{"b": 1}'))[0]])
    assert '"arguments": {"a": null}}' in labelled(processor, batch["labels"][0])[0]


def test_unknown_options_and_templates_are_refused(processor):
    with pytest.raises(TypeError, match="truncation"):
        ChatCollator(processor, truncation=True)
    processor.chat_template = "{{ messages }}"
    with pytest.raises(ValueError, match="no for_training variable"):
        ChatCollator(processor)
