"""`Conversation` on a ChatML template, held to a fresh `generate`, and tool calls in XML."""

import copy
import json

import jsonschema
import pytest
import torch
from support import assert_close, chat_inputs, clip, count_calls, picture
from support.dictation import dictated
from support.omni_checkpoints import sound
from support.sound_samples import tone, write_sound

from nemotron_h_vl import Conversation
from nemotron_h_vl.chat.constraints import Constraints

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "metric": {"type": "boolean"},
        "unit": {"enum": ["c", "f"]},
        "place": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
    },
    "required": ["days", "unit"],
    "$defs": {"Place": {"type": "array", "items": {"type": "integer"}}},
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": PARAMETERS}}]
ARGUMENTS = {"code": "42", "days": 3, "metric": True, "unit": "c", "place": [1, 2]}
CALL = (
    "<tool_call>\n<function=forecast>\n<parameter=code>\n42\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
    "<parameter=metric>\nTrue\n</parameter>\n<parameter=unit>\nc\n</parameter>\n"
    "<parameter=place>\n[1, 2]\n</parameter>\n</function>\n</tool_call>"
)


def test_each_turn_computes_only_what_it_adds_and_equals_a_fresh_run(own_model, processor, tmp_path):
    movie = write_sound(tmp_path / "a.mkv", [tone(440, 1)], 16_000, clip(0, 96, 54, 6))
    heard = count_calls(own_model.sound_encoder)
    chat = Conversation(own_model, processor, use_audio_in_video=True)
    turns = [{"videos": movie}, {"audio": (sound(1, 9000), 8000), "images": picture(0, 60, 90)}, {}]
    for number, media in enumerate(turns):
        scores = []
        heard.clear()
        noting = [lambda _, logits, scores=scores: scores.append(logits.clone()) or logits]
        reply = chat.ask("And now?", **media, max_new_tokens=2, logits_processor=noting)
        assert (heard, reply.reused_tokens > 0) == ([1] if media else [], number > 0)
        assert reply.reasoning is not None  # it is on by default
        inputs = chat_inputs(processor, chat.messages[:-1], use_audio_in_video=True)
        assert_close(scores[0], own_model(**inputs).logits[:, -1])
    assert chat.ask("Short.", think=False, max_new_tokens=1).reasoning is None


def test_another_sound_of_the_same_length_is_not_taken_from_the_cache(model, processor):
    chat = Conversation(model, processor)
    chat.ask("What?", audio=sound(0, 4000), max_new_tokens=1)
    chat.messages[0]["content"][0]["audio"] = sound(1, 4000)
    assert chat.ask("Sure?", max_new_tokens=1).reused_tokens == 0


def test_a_call_is_read_by_its_schema_and_goes_back_as_it_was_written(model, processor):
    call = "<tool_call>\n<function=forecast>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"
    deltas = []
    chat = Conversation(model, processor, tools=TOOLS)
    reply = chat.ask("Rain?", on_delta=deltas.append, **dictated(processor, f"H</think>W\n{call}\n<|im_end|>"))
    assert (reply.reasoning, reply.answer, "".join(delta.answer for delta in deltas)) == ("H", "W", "W")
    assert reply.tool_calls == [{"type": "function", "function": {"name": "forecast", "arguments": {"days": 3}}}]
    assert call in processor.apply_chat_template(chat.messages)


def test_openais_forms_of_a_call_and_a_result_reach_the_template(processor):
    call = {"id": "a", "type": "function", "function": {"name": "forecast", "arguments": json.dumps(ARGUMENTS)}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": {"a": True}}]
    prompt = processor.apply_chat_template(messages)
    assert CALL in prompt
    assert '{"a": true}' in prompt


def test_parse_response_finds_the_call(processor):
    message = processor.tokenizer.parse_response(
        f"Hm.</think>{CALL}<|im_end|>", prefix="<|im_start|>assistant\n<think>\n"
    )
    (call,) = message["tool_calls"]
    assert (message["reasoning_content"], call["function"]["name"]) == ("Hm.", "forecast")
    assert call["function"]["arguments"]["place"] == [1, 2]


@pytest.mark.parametrize("value", ["", "a\n\n b ", "x</parameter>y", "<tool_call><function=f></function></tool_call>"])
def test_a_string_keeps_its_text_and_a_call_that_is_cut_off_stays_text(processor, value):
    constraints = Constraints(processor.tokenizer, [11], tools=TOOLS, tool_call_format="xml")
    answer, calls = constraints.split_tool_calls(CALL.replace("42", value) + "\n" + CALL[:-3])
    assert answer == CALL[:-3]
    assert [call["function"]["arguments"] for call in calls] == [ARGUMENTS | {"code": value}]


@pytest.mark.parametrize("has_tag_tokens", [False, True])
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_the_grammar_takes_a_right_call_and_no_wrong_one(processor, has_tag_tokens, choice):
    tokenizer = copy.deepcopy(processor.tokenizer)
    if has_tag_tokens:
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tools = [{"function": TOOLS[0]["function"] | {"strict": True}}]
    grammar = Constraints(tokenizer, [11], tools=tools, tool_choice=choice, tool_call_format="xml").grammar

    def accepts(text):
        matcher = grammar.direct.deep_copy()
        tokens = tokenizer.encode(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    assert accepts(CALL)
    assert accepts(f"{CALL}\n{CALL}\n")
    assert accepts("Words.") == accepts(f"Words.\n{CALL}") == (choice == "auto")
    for right, wrong in [("\n3\n", "\n30\n"), ("\nc\n", "\nk\n"), ("[1, 2]", '["a"]'), ("=days", "=weeks")]:
        assert not accepts(CALL.replace(right, wrong))


def test_a_random_model_is_held_to_a_call_after_its_reasoning(model, processor):
    schema = {"type": "object", "properties": {"n": PARAMETERS["properties"]["days"]}, "required": ["n"]}
    torch.manual_seed(0)
    chat = Conversation(model, processor, tools=[{"function": {"name": "f", "parameters": schema}}])
    options = {"tool_choice": "required", "parallel_tool_calls": False, "thinking_budget": 2}
    (call,) = chat.ask("Go.", **options, max_new_tokens=200, do_sample=True).tool_calls
    jsonschema.validate(call["function"]["arguments"], schema)
