import json

import pytest

from nemotron_h_vl.chat.replies import split_tool_calls


def block(**fields):
    return f"<TOOLCALL>{json.dumps([{'name': 'f', **fields}])}</TOOLCALL>"


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({"arguments": {"a": 1}}, {"a": 1}),
        ({"arguments": '{"a": 1}'}, {"a": 1}),
        ({"parameters": {"a": 1}}, {"a": 1}),
        ({"parameters": '{"a": 1}', "arguments": ""}, {"a": 1}),
        ({"arguments": ""}, {}),
        ({"arguments": " "}, {}),
        ({"arguments": None}, {}),
        ({}, {}),
        ({"arguments": "Oslo"}, "Oslo"),
        ({"arguments": "3"}, "3"),
    ],
)
def test_arguments_become_a_dict_if_they_stand_for_one(fields, arguments):
    assert split_tool_calls(block(**fields)) == (
        "",
        [{"type": "function", "function": {"name": "f", "arguments": arguments}}],
    )


@pytest.mark.parametrize("text", [block(args={"a": 1}), "<TOOLCALL>" + "[" * 5000], ids=range(2))
def test_a_call_whose_arguments_cannot_be_read_stays_in_the_answer(text):
    assert split_tool_calls(text) == (text, [])
