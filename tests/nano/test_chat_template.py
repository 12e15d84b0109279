import json

import pytest
from jinja2 import TemplateError
from support import published_file

IMAGE, VIDEO = {"type": "image"}, {"type": "video"}
ANSWER, REASON = "<SPECIAL_11>Assistant\n<think></think>", "<SPECIAL_11>Assistant\n<think>\n"


def text(words):
    return {"type": "text", "text": words}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def test_the_recorded_conversations(processor):
    cases = json.loads(published_file("chat_template_cases.json").read_text())
    assert len(cases) == 25
    for case in cases:
        options = {"tools": case["tools"], "add_generation_prompt": case["add_generation_prompt"], "tokenize": False}
        if case.get("raises"):
            with pytest.raises(TemplateError, match="video"):
                processor.tokenizer.apply_chat_template(case["messages"], **options)
        else:
            assert processor.tokenizer.apply_chat_template(case["messages"], **options) == case["expected"]


@pytest.mark.parametrize(
    ("content", "shown", "ending"),
    [
        (" Why? ", "Why?", ANSWER),
        ("/think Why /no_think?", "Why ?", REASON),
        ("Is </think> a tag?", "Is </think> a tag?", ANSWER),
        ([text("Why? /think"), text(" /no_think")], "Why?", ANSWER),
        ([text("\n\nLook."), IMAGE], "<image>\nLook.", ANSWER),
        ([VIDEO, IMAGE, text("a"), IMAGE, text("b")], "<image 1><image> <image 2><image>\n<video>\nab", ANSWER),
        ([IMAGE, text("Here: <image>")], "Here: <image>", ANSWER),
    ],
)
def test_one_user_message(processor, content, shown, ending):
    rendered = processor.apply_chat_template([says("user", content)], add_generation_prompt=True)
    assert rendered == f"<s><SPECIAL_10>System\n\n<SPECIAL_11>User\n{shown}\n{ending}"


def test_system_text_earlier_reasoning_and_tools(processor):
    calls = [{"function": {"name": "add", "arguments": {"to": "é"}}}, {"name": "nap", "arguments": "{}"}]
    messages = [
        says("system", [text("Be kind. /think")]),
        says("user", "Go."),
        says("assistant", "<think>\nplan\n</think>\n\nOn it.", tool_calls=calls),
        says("tool", "3"),
        says("tool", [text("done")]),
        says("assistant", None, tool_calls=calls[1:]),
    ]
    assert processor.apply_chat_template(messages, add_generation_prompt=True) == (
        "<s><SPECIAL_10>System\nBe kind.\n<SPECIAL_11>User\nGo.\n<SPECIAL_11>Assistant\nOn it.\n\n"
        '<TOOLCALL>[{"name": "add", "arguments": {"to": "é"}}, {"name": "nap", "arguments": {}}]</TOOLCALL>\n'
        "<SPECIAL_12>\n<SPECIAL_11>User\n<TOOL_RESPONSE>[3, done]</TOOL_RESPONSE>\n<SPECIAL_11>Assistant\n"
        f'<TOOLCALL>[{{"name": "nap", "arguments": {{}}}}]</TOOLCALL>\n<SPECIAL_12>\n{REASON}'
    )


@pytest.mark.parametrize(
    ("message", "complaint"), [(says("user", [VIDEO, text("/think")]), "video"), (says("human", "Hi"), "'human'")]
)
def test_what_has_no_rendering_is_refused(processor, message, complaint):
    with pytest.raises(TemplateError, match=complaint):
        processor.apply_chat_template([message])


@pytest.mark.parametrize(
    "result",
    [
        [text("a"), {"type": "row", "id": 1}],
        [{"type": "text", "size": 1}],
        [{"type": "video", "title": "a"}],
        {"a": 1},
        3,
        [],
    ],
)
def test_a_tool_result_that_is_not_all_text_parts_is_json(processor, result):
    rendered = processor.apply_chat_template([says("assistant", "", tool_calls=[{"name": "f"}]), says("tool", result)])
    assert '{"name": "f", "arguments": {}}' in rendered
    assert rendered.endswith(f"<TOOL_RESPONSE>[{json.dumps(result)}]</TOOL_RESPONSE>\n")


@pytest.mark.parametrize("name", ["think", "enable_thinking", "system", "images", "videos", "documents"])
def test_a_keyword_that_the_template_does_not_read_is_refused(processor, name):
    with pytest.raises(TypeError, match=f"Unknown option: {name}"):
        processor.apply_chat_template([says("user", "Hi")], **{name: [{}]})
