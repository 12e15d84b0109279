"""Schemas, tool choices and the thinking budget. The model has seeded weights, so only a constraint can make JSON."""

import json
import random
from contextlib import suppress

import jsonschema
import pydantic
import pytest
import torch
from support import published_tokenizer
from support.dictation import dictated
from transformers import AutoTokenizer, TextIteratorStreamer

from nemotron_h_vl import Conversation
from nemotron_h_vl.chat import constraints as constraints_module
from nemotron_h_vl.chat.constraints import Constraints
from nemotron_h_vl.chat.streaming import ReplyStreamer, StopStringFound

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 2},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 0, "maximum": 99}},
}
TOOLS = [{"type": "function", "function": {"name": "measure", "parameters": SCHEMA}}, {"name": 'w"ait'}]
CALL = '<TOOLCALL>[{"name": "measure", "arguments": {"name": "a", "sizes": []}}]</TOOLCALL>'
END = "<SPECIAL_12>"
DECODING = {
    "greedy": {},
    "sampled": {"do_sample": True},
    "beams": {"num_beams": 3},
    "speculative": {"prompt_lookup_num_tokens": 3},
}


@pytest.mark.parametrize("decoding", DECODING.values(), ids=DECODING)
@pytest.mark.parametrize("think", [False, True])
def test_the_answer_fits_the_schema(model, processor, decoding, think):
    torch.manual_seed(0)
    chat = Conversation(model, processor, think=think)
    reply = chat.ask('{"name": 1, "sizes": "x"}', response_format=SCHEMA, thinking_budget=4, **decoding)
    assert reply.finished
    assert reply.parsed == json.loads(reply.answer)
    jsonschema.validate(reply.parsed, SCHEMA)


def test_a_schema_and_a_budget_leave_the_reasoning_as_it_was(model, processor):
    free = Conversation(model, processor).ask("Hi", think=True, max_new_tokens=9)
    held = Conversation(model, processor).ask("Hi", think=True, thinking_budget=9, response_format=SCHEMA)
    assert (free.answer, free.completion_tokens) == ("", 9)
    assert held.reasoning == free.reasoning


def test_an_answer_that_is_cut_off_is_marked(model, processor):
    reply = Conversation(model, processor).ask("Hi", response_format=SCHEMA, max_new_tokens=5)
    assert (reply.finished, reply.parsed) == (False, None)
    assert '{"name'.startswith(reply.answer)


class Flag(pydantic.BaseModel, extra="forbid"):
    on: bool


@pytest.mark.parametrize("form", [Flag, {"type": "json_schema", "json_schema": {"schema": Flag.model_json_schema()}}])
def test_other_forms_of_a_schema(model, processor, form):
    assert Conversation(model, processor).ask("Hi", response_format=form).parsed in ({"on": True}, {"on": False})


def test_each_row_of_a_batch_is_held_by_itself(model, processor):
    thinking = [True, False, True]
    chats = [[{"role": "user", "content": text}] for text in ("A /think", "A longer one", "Third /think")]
    inputs = processor.apply_chat_template(
        chats, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", padding=True
    )
    constraints = Constraints(
        processor.tokenizer, [processor.tokenizer.convert_tokens_to_ids(END)], response_format=SCHEMA, thinking_budget=3
    )
    length = inputs.input_ids.shape[1]
    rows = model.generate(**inputs, logits_processor=constraints.logits_processors(length, thinking), max_new_tokens=99)
    for chat, row, think in zip(chats, rows[:, length:].tolist(), thinking, strict=True):
        alone = Conversation(model, processor, chat).reply(response_format=SCHEMA, thinking_budget=3)
        assert constraints.read_reply(row, think, alone.prompt_tokens) == alone


@pytest.mark.parametrize("budget", range(16))
def test_the_budget_closes_the_tag_once_wherever_it_falls(model, processor, budget):
    wanted = processor.tokenizer.encode("abc</think>" + "x" * 30, add_special_tokens=False)
    written = []

    def prefer(ids, scores):
        written.append(ids[0, -1].item())
        return scores.index_fill(1, torch.tensor(wanted[len(written) - 1]), 1e4)

    chat = Conversation(model, processor, think=True)
    reply = chat.ask("Hi", thinking_budget=budget, logits_processor=[prefer], max_new_tokens=30)
    assert reply.reasoning == "abc"[:budget]
    assert set(reply.answer) == {"x"}


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": 'w"ait'}}])
def test_a_required_call_fits_its_tool(model, processor, choice):
    chat = Conversation(model, processor, tools=TOOLS)
    reply = chat.ask("Hi", tool_choice=choice, parallel_tool_calls=False)
    (function,) = [call["function"] for call in reply.tool_calls]
    assert reply.answer == ""
    if choice != "required" or function["name"] != "measure":
        assert function == {"name": 'w"ait', "arguments": {}}
    else:
        jsonschema.validate(function["arguments"], SCHEMA)


def test_tool_choice_none_keeps_the_prompt_and_reads_no_calls(model, processor):
    reply = Conversation(model, processor, tools=TOOLS).ask("Hi", tool_choice="none", **dictated(processor, CALL))
    assert (reply.answer, reply.tool_calls) == (CALL, [])
    assert reply.prompt_tokens == Conversation(model, processor, tools=TOOLS).ask("Hi", max_new_tokens=1).prompt_tokens


def test_a_tag_inside_the_json_is_text(model, processor):
    text = "<TOOLCALL>[]</TOOLCALL>"
    chat = Conversation(model, processor, tools=TOOLS)
    assert chat.ask("Hi", response_format={"type": "string"}, **dictated(processor, f'"{text}"\n{END}')).parsed == text


@pytest.fixture(scope="module")
def tekken(tmp_path_factory):
    folder = published_tokenizer.write_tokenizer(tmp_path_factory.mktemp("tekken"), tmp_path_factory)
    return AutoTokenizer.from_pretrained(folder)


def allows(tokenizer, text, thinking=False, **arguments):
    ids = torch.tensor([tokenizer.encode(text + END, add_special_tokens=False)])
    (constraint,) = Constraints(tokenizer, [12], **arguments).logits_processors(0, [thinking])
    steps = range(ids.shape[1])
    return all(constraint(ids[:, :step], torch.zeros(1, 132096))[0, ids[0, step]] == 0 for step in steps)


@pytest.mark.slow
def test_what_the_grammar_allows_in_the_published_tokens(tekken):
    value = '{"name": "é猫", "sizes": [7]}'
    as_json = {"response_format": SCHEMA}
    assert allows(tekken, f"So <box>1</box>.\n</think>\n\n{value}\n", thinking=True, **as_json)
    assert allows(tekken, f"So.</think>{value}", thinking=True, **as_json)
    assert not allows(tekken, f"So.</think>[{value}", thinking=True, **as_json)  # ">[" is one token
    assert not allows(tekken, "So.", thinking=True, **as_json)
    assert not allows(tekken, value[:-1], **as_json)
    assert not allows(tekken, CALL, **as_json)
    assert allows(tekken, CALL, tools=TOOLS, **as_json)
    assert not allows(tekken, value, tools=TOOLS, tool_choice="required", **as_json)

    strict = {"tools": [{**TOOLS[0]["function"], "strict": True}]}
    twice = CALL.replace("}}]", '}}, {"name": "measure", "arguments": {"name": "b", "sizes": [1]}}]')
    assert allows(tekken, "No <b>tool</b>.\n", **strict)
    assert allows(tekken, f"Wait.\n\n{twice}\n", **strict)
    assert not allows(tekken, twice, parallel_tool_calls=False, **strict)
    assert not allows(tekken, "Wait. " + CALL.replace("[]", "1"), **strict)


REFUSED = [
    ({"response_format": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
    ({"response_format": {"type": "objekt"}}, "objekt"),
    ({"response_format": {"type": "json_schema"}}, "needs"),
    ({"response_format": "schema.json"}, "as a dict"),
    ({"response_format": {"const": 1}, "min_new_tokens": 9}, "min_new_tokens"),
    ({"thinking_budget": -1}, "0 or more"),
    ({"tool_choice": "required"}, "no such tool"),
    ({"tool_choice": "always"}, "'auto', 'none'"),
    ({"stop": ["a", ""]}, "none of them empty"),
]


@pytest.mark.parametrize(("options", "message"), REFUSED)
def test_what_cannot_be_kept_is_refused(model, processor, options, message):
    chat = Conversation(model, processor)
    with pytest.raises((TypeError, ValueError), match=message):
        chat.ask("Hi", **options)
    assert chat.messages == []


def test_only_a_grammar_needs_the_extra(model, processor, monkeypatch):
    monkeypatch.setattr(constraints_module, "find_spec", lambda name: None)
    chat = Conversation(model, processor, tools=TOOLS)
    assert chat.ask("Hi", think=True, thinking_budget=0, max_new_tokens=20).reasoning == ""
    with pytest.raises(ValueError, match="pip install llguidance"):
        chat.ask("Hi", response_format=SCHEMA)


def test_deltas_add_up_to_the_reply(processor):
    rng = random.Random(0)
    tokenizer = processor.tokenizer
    pieces = ["a", " ", "\n", "猫", "</think>", "</thi", "<", "<TOOLCALL>", "<TOOLCALL>[]</TOOLCALL>", "<TOOL"]
    for _ in range(300):
        stop = rng.sample(["a ", "\n", "猫a", "<T", " <"], k=rng.choice([0, 0, 1, 2]))
        constraints = Constraints(tokenizer, [tokenizer.convert_tokens_to_ids(END)], stop=stop)
        tokens = tokenizer.encode("".join(rng.choices(pieces, k=6)) + END, add_special_tokens=False)
        tokens = tokens[: rng.choice([None, -2])]
        thinking = rng.random() < 0.7
        deltas = []
        streamer = ReplyStreamer(constraints, thinking, deltas.append)
        streamer.put(torch.tensor([[1]]))
        with suppress(StopStringFound):
            streamer.put(torch.tensor(tokens))
        reply = constraints.read_reply(streamer.tokens, thinking, prompt_tokens=1)
        streamer.finish(reply)
        assert "".join(delta.reasoning for delta in deltas) == (reply.reasoning or "")
        assert "".join(delta.answer for delta in deltas) == reply.answer


@pytest.mark.parametrize(
    ("stop", "answer", "stopped_by", "written"),
    [
        ("b", "a", "b", "b c\n</think>\n\na b"),
        (["c", "\n"], "a b", "\n", "b c\n</think>\n\na b\n"),
        (["c", "b\nc"], "a", "b\nc", "b c\n</think>\n\na b\nc"),
        ("cd", "a b\nc", None, f"b c\n</think>\n\na b\nc{END}"),
    ],
)
def test_stop_ends_the_answer_at_once_and_spares_the_reasoning(model, processor, stop, answer, stopped_by, written):
    streamer = TextIteratorStreamer(processor.tokenizer, skip_prompt=True, timeout=1)
    options = dictated(processor, f"b c\n</think>\n\na b\nc{END}")
    reply = Conversation(model, processor, think=True).ask("Hi", stop=stop, streamer=streamer, **options)
    assert (reply.reasoning, reply.answer, reply.stopped_by) == ("b c", answer, stopped_by)
    assert reply.finished == (stopped_by is None)
    assert "".join(streamer) == written
    assert reply.completion_tokens == len(processor.tokenizer.encode(written, add_special_tokens=False))


def test_a_delta_comes_as_soon_as_it_is_certain(model, processor):
    options = dictated(processor, f"a <b\n</think>\n\n猫 c{CALL}{END}")
    steps = []
    options["logits_processor"].append(lambda ids, scores: steps.append(1) or scores)
    seen = []
    chat = Conversation(model, processor, think=True)
    chat.ask("Hi", on_delta=lambda delta: seen.append((len(steps), *delta)), **options)
    assert seen == [(1, "a", ""), (4, " <b", ""), (18, "", "猫"), (20, "", " c")]
