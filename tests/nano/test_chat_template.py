import json
import random
import re

import minijinja
import pytest
from jinja2 import TemplateError
from support import ROOT, published_file
from transformers import AutoProcessor

from nemotron_h_vl.chat.reasoning import has_flag, with_flag

IMAGE, VIDEO = {"type": "image"}, {"type": "video"}
ANSWER, REASON = "<SPECIAL_11>Assistant\n<think></think>", "<SPECIAL_11>Assistant\n<think>\n"
RELEASE = ROOT / "tests" / "data" / "release_0_1" / "nano"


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
        ("Open example.org/thinking", "Open example.org/thinking", ANSWER),
        ("/think ls a/no_think /think/a /think.py", "ls a/no_think /think/a /think.py", REASON),
        ([text("Why?"), text("/think")], "Why?", REASON),
        ([IMAGE, text("\n"), text("\n/think\nWhy?")], "<image>\n\nWhy?", REASON),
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
        [{"type": "image", "url": "https://example.org/a.png", "data": {"width": 3}}],
        {"type": "report", "data": "abc"},
        3,
        [],
    ],
)
def test_a_tool_result_that_is_not_all_text_parts_is_json(processor, result):
    rendered = processor.apply_chat_template([says("assistant", "", tool_calls=[{"name": "f"}]), says("tool", result)])
    assert '{"name": "f", "arguments": {}}' in rendered
    assert rendered.endswith(f"<TOOL_RESPONSE>[{json.dumps(result)}]</TOOL_RESPONSE>\n")


@pytest.mark.parametrize("name", ["think", "enable_thinkin", "system", "images", "videos", "documents"])
def test_a_keyword_that_the_template_does_not_read_is_refused(processor, name):
    with pytest.raises(TypeError, match=f"Unknown option: {name}"):
        processor.apply_chat_template([says("user", "Hi")], **{name: [{}]})


@pytest.mark.parametrize(
    ("result", "kind"),
    [
        ([{"type": "image", "url": "data:image/png;base64,AAAA"}], "image"),
        ([{"type": "video", "url": "data:;base64,AAAA"}], "video"),
        ([text("a"), {"type": "image", "data": "AAAA", "mimeType": "image/png"}], "image"),
        ({"content": [{"type": "audio", "data": "AAAA"}], "isError": False}, "audio"),
        ([{"type": "resource", "resource": {"blob": "AAAA", "mimeType": "image/png"}}], "image"),
        ([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}], "image"),
        ([{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}], "image"),
        ({"screenshot": "data:image/png;base64,AAAA"}, "image"),
    ],
)
def test_media_in_a_tool_result_are_refused(processor, result, kind):
    with pytest.raises(ValueError, match=f"no {kind} in a message of the role 'tool'"):
        processor.apply_chat_template([says("tool", result)])


def test_flags_are_the_words_that_splitting_finds(processor):
    rng = random.Random(0)
    for _ in range(500):
        typed = "".join(rng.choices(["/think", "/no_think", " ", " ", "\n", "a", ".", "?", "/", "<", ">"], k=6))
        words = re.split(r"(\s)", typed)
        flags = [word.rstrip(".?") if word.rstrip(".?") in ("/think", "/no_think") else "" for word in words]
        shown = "".join(word.removeprefix(flag) for word, flag in zip(words, flags, strict=True)).strip()
        assert has_flag(typed) == any(flags)
        for think in (None, True, False):
            rendered = processor.apply_chat_template(
                with_flag([says("user", typed)], think), add_generation_prompt=True
            )
            thinks = "/think" in flags if think is None else think
            assert rendered.endswith(f"User\n{shown}\n{REASON if thinks else ANSWER}"), typed


@pytest.mark.parametrize(
    ("switch", "typed", "ending"),
    [(True, "Hi", REASON), (True, "Hi /no_think", REASON), (False, "Hi /think", ANSWER), (None, "Hi /think", REASON)],
)
def test_enable_thinking_overrides_the_flags(processor, switch, typed, ending):
    options = {"enable_thinking": switch, "add_generation_prompt": True, "tokenize": False}
    for renderer in (processor, processor.tokenizer):
        assert renderer.apply_chat_template([says("user", typed)], **options).endswith(f"User\nHi\n{ending}")


def test_enable_thinking_is_checked(processor):
    with pytest.raises(ValueError, match="True or False, not 'false'"):
        processor.apply_chat_template([says("user", "Hi")], enable_thinking="false")
    with pytest.raises(TemplateError, match="video"):
        processor.apply_chat_template([says("user", [VIDEO])], enable_thinking=True)


@pytest.mark.parametrize(
    ("answer", "opening", "learned"),
    [
        (says("assistant", "<think>\nHm.\n</think>\n\nTwo."), "<think>\n", "Hm.\n</think>\n\nTwo."),
        (says("assistant", "Hm.\n</think>\n\nTwo."), "<think>\n", "Hm.\n</think>\n\nTwo."),
        (says("assistant", "Two.", reasoning_content="Hm."), "<think>\n", "Hm.\n</think>\n\nTwo."),
        (says("assistant", "Two.", thinking="Hm."), "<think>\n", "Hm.\n</think>\n\nTwo."),
        (says("assistant", [text("<think></think>Two.")]), "<think></think>", "Two."),
        (says("assistant", "Two."), "", "Two."),
    ],
)
def test_only_a_final_answer_keeps_its_reasoning(processor, answer, opening, learned):
    messages = [says("user", "A"), answer, says("user", "B"), answer]
    inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
    ids = inputs.input_ids[0]
    assert processor.decode(ids).endswith(
        f"Assistant\nTwo.\n<SPECIAL_12>\n<SPECIAL_11>User\nB\n<SPECIAL_11>Assistant\n{opening}{learned}\n<SPECIAL_12>\n"
    )
    labelled = [token for token, is_answer in zip(ids, inputs.assistant_masks[0], strict=True) if is_answer]
    assert processor.decode(labelled) == f"Two.\n<SPECIAL_12>{learned}\n<SPECIAL_12>"
    assert "Hm." not in processor.apply_chat_template(messages, add_generation_prompt=True)


@pytest.mark.parametrize(
    "start", ['<think></think>{"answer":', "<think></think>", "<think>\nI see", "<think>a</think>b"]
)
def test_a_final_message_is_continued_as_it_was_written(processor, start):
    rendered = processor.apply_chat_template(
        [says("user", "Hi"), says("assistant", start)], continue_final_message=True
    )
    assert rendered.endswith(f"User\nHi\n<SPECIAL_11>Assistant\n{start}")


def random_chat(rng, texts):
    def content(*media):
        parts = rng.choices([*media, *(text(words) for words in texts)], k=rng.randint(0, 3))
        return rng.choice([parts, rng.choice(texts)])

    calls = [
        {"function": {"name": "f", "arguments": {"é": [1, None]}}},
        {"name": "g", "arguments": "{}"},
        {"name": "h"},
    ]
    messages = []
    for role in rng.choices(["system", "user", "assistant", "tool"], k=rng.randint(1, 5)):
        if role == "assistant":
            more = rng.choice([{}, {"tool_calls": rng.sample(calls, 2)}, {"reasoning_content": "Hm."}])
            messages.append(says(role, rng.choice([content(), None, "<think>\na</think> b</think>c"]), **more))
        elif role == "tool":
            messages.append(says(role, rng.choice([content(), {"a": 1}, [1, text("a")]])))
        else:
            messages.append(says(role, content(IMAGE, IMAGE)))
    return messages


def test_the_released_template_still_works_and_writes_the_same_prompts(processor):
    released = (RELEASE / "chat_template.jinja").read_text()
    assert AutoProcessor.from_pretrained(RELEASE).chat_template == processor.chat_template
    rng = random.Random(0)
    for _ in range(300):
        messages = with_flag(
            random_chat(rng, ["", "\n a ", "é <image>", " /think ", "\n/no_think\n"]), rng.choice([None, True])
        )
        options = {"add_generation_prompt": True, "for_training": rng.random() < 0.5}
        options["tools"] = rng.choice([None, [{"function": {"name": "f"}}, {"name": "g"}]])
        want = processor.apply_chat_template(messages, chat_template=released, **options)
        assert processor.apply_chat_template(messages, **options) == want


def test_minijinja_renders_what_jinja_does(processor):
    """Servers written in Rust use it. They delete transformers' own tags as this does, and supply `tojson`."""
    source = processor.chat_template.replace("{% generation %}", "").replace("{% endgeneration %}", "")
    engine = minijinja.Environment(
        templates={"chat": source}, filters={"tojson": lambda value: json.dumps(value, ensure_ascii=False)}
    )
    rng = random.Random(0)
    for _ in range(300):
        messages = random_chat(rng, ["", "\n é ", "a.org/thinking", "/think", "a /no_think.", "<think></think>a"])
        options = {name: rng.random() < 0.5 for name in ("add_generation_prompt", "for_training")}
        options |= rng.choice([{}, {"enable_thinking": True}, {"tools": [{"function": {"name": "f"}}]}])
        want = processor.apply_chat_template(messages, **options)
        assert engine.render_template("chat", messages=messages, **options) == want
