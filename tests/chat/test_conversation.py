"""`Conversation`, held to a fresh `generate` on the whole history."""

import pytest
import torch
from jinja2 import TemplateError
from support import assert_close, checkpoints, clip, count_calls, picture, says
from support.conversations import Recorder, checked
from support.dictation import dictated
from support.video_samples import write_video

from nemotron_h_vl import Conversation
from nemotron_h_vl.chat.replies import split_tool_calls
from nemotron_h_vl.decoding.generation import _can_take_an_extra_step
from nemotron_h_vl.media.video_files import VideoFile


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_turn_equals_a_fresh_run_and_reuses_the_turn_before(model, processor, device):
    chat = Conversation(model.to(device), processor, tools=[{"name": "f"}], max_num_tiles=2)
    replies = [
        checked(chat, "Typed: <image><SPECIAL_11>", images=picture(0, 320, 160)),
        checked(chat, "Why?", think=True),
        checked(chat, "These?", videos=[clip(1, 40, 30, 4), clip(2, 40, 30, 3)]),
        checked(chat, "And after them?", images=[picture(3, 9, 9)], num_beams=2),
    ]
    chat.messages += [says("tool", "<SPECIAL_12>")]
    replies.append(checked(chat))
    prompts = [len(processor.tokenizer.encode(f"<SPECIAL_11>Assistant\n<think>{end}")) for end in ("</think>", "\n")]
    ends = [reply.prompt_tokens - prompts[reply.reasoning is not None] for reply in replies]
    assert [reply.reused_tokens for reply in replies] == [0, *ends[:-1]]


def test_a_later_turn_computes_only_what_is_new(model, processor, tmp_path, monkeypatch):
    chat = Conversation(model, processor)
    tower = count_calls(model.vision_model)
    stack = count_calls(model.language_model.backbone.layers[0], lambda hidden: hidden.shape[1])
    chat.ask("First", images=picture(0, 320, 240), videos=write_video(tmp_path / "a.mp4", 30), max_new_tokens=3)
    monkeypatch.setattr(VideoFile, "read", lambda *_: pytest.fail("decoded again"))
    tower.clear()
    stack.clear()
    reply = chat.ask("Second", images=picture(1, 9, 9), max_new_tokens=1)
    assert (tower, sum(stack)) == ([1], reply.prompt_tokens - reply.reused_tokens)
    assert reply.reused_tokens > reply.prompt_tokens * 0.7


def test_a_reply_lets_generate_read_the_stop_flag_late(model, processor, monkeypatch):
    run_loop = model.run_decoding_loop
    allowed = []

    def watch(loop):
        allowed.append(_can_take_an_extra_step(loop))
        return run_loop(loop)

    monkeypatch.setattr(model, "run_decoding_loop", watch)
    model.generation_config.return_dict_in_generate = True
    Conversation(model, processor).ask("Hi", max_new_tokens=2)
    assert allowed == [True]


CHANGES = {
    "text": lambda chat, _: chat.messages[0]["content"][-1].update(text="Frist"),
    "image": lambda chat, _: chat.messages[0]["content"][0].update(image=picture(1, 9, 9)),
    "video": lambda chat, folder: chat.messages[0]["content"][1].update(
        video=write_video(folder / "b.mp4", list(clip(5, 96, 32, 12)))
    ),
    "tile limit": lambda chat, _: setattr(chat.processor, "max_num_tiles", 1),
    "frame limit": lambda chat, _: setattr(chat.processor, "max_frames", 2),
    "rate": lambda chat, _: setattr(chat.model, "video_pruning_rate", 0.2),
    "tools": lambda chat, _: setattr(chat, "tools", [{"name": "f"}]),
    "all messages": lambda chat, _: chat.messages.clear(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_any_change_to_what_the_cache_holds_starts_again(model, processor, tmp_path, change):
    chat, file = Conversation(model, processor), write_video(tmp_path / "a.mp4", 12)
    checked(chat, "First", images=picture(0, 18, 9), videos=file)
    change(chat, tmp_path)
    assert checked(chat, "Second").reused_tokens == 0
    assert checked(chat, "Third", video_pruning_rate=0).reused_tokens == 0


def test_think_false_outranks_earlier_flags_even_beside_a_video(model, processor):
    chat = Conversation(model, processor)
    assert chat.ask("Why? /think </think>", max_new_tokens=1).reasoning is not None
    reply = chat.ask("This?", videos=clip(0, 9, 9, 2), think=False, max_new_tokens=1)
    assert (reply.reasoning, reply.reused_tokens > 0) == (None, True)


def test_a_misplaced_option_is_told_where_to_go(model, processor):
    with pytest.raises(TypeError, match=r"temperature.*ask\(\)"):
        Conversation(model, processor, temperature=0.5)
    with pytest.raises(TypeError, match=r"fps.*Conversation\(\)"):
        Conversation(model, processor).ask("Hi", fps=1)


def test_the_last_answer_can_be_edited_or_made_again(model, processor):
    chat = Conversation(model, processor)
    first = checked(chat, "First", images=picture(0, 9, 9))
    chat.messages.pop()
    again = checked(chat)
    chat.messages[-1]["content"] = "Better."
    assert again.answer == first.answer
    assert checked(chat, "Second").reused_tokens == again.reused_tokens > 0


def test_a_turn_that_fails_loses_nothing(model, processor):
    def interrupt(*_):
        raise KeyboardInterrupt

    chat = Conversation(model, processor)
    checked(chat, "First", videos=clip(0, 9, 9, 3))
    with pytest.raises(ValueError, match=r"absent\.png"):
        chat.ask("Second", images="absent.png")
    with pytest.raises(TemplateError, match="video"):
        chat.ask("Second", think=True)
    with pytest.raises(ValueError, match="num_return_sequences must be 1"):
        chat.ask("Second", do_sample=True, num_return_sequences=2)
    hook = model.language_model.backbone.layers[3].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        chat.ask("Second")
    hook.remove()
    assert len(chat.messages) == 2
    checked(chat, "Second")


def test_reasoning_answer_and_tool_calls_come_apart_and_go_back_into_the_history(model, processor):
    calls = '<TOOLCALL>[{"name": "add", "arguments": {"to": "é"}}, {"name": "nap", "arguments": {}}]</TOOLCALL>'
    chat = Conversation(model, processor, [says("system", "/think")])
    reply = chat.ask("Go.", **dictated(processor, f"Plan.\n</think>\n\nOn it.\n\n{calls}\n<SPECIAL_12>"))
    assert (reply.reasoning, reply.answer, reply.finished) == ("Plan.", "On it.", True)
    assert reply.tool_calls[0] == {"type": "function", "function": {"name": "add", "arguments": {"to": "é"}}}
    assert processor.apply_chat_template(chat.messages).endswith(f"</think>\n\nOn it.\n\n{calls}\n<SPECIAL_12>\n")

    reply = chat.ask("More.", **dictated(processor, "Still think"))
    assert (reply.reasoning, reply.answer, reply.tool_calls, reply.finished) == ("Still think", "", [], False)
    reply = chat.ask("Quick.", think=False, **dictated(processor, "Yes.\n<SPECIAL_12>"))
    assert (reply.reasoning, reply.answer) == (None, "Yes.")


def test_stop_strings_and_the_generation_configs_length(model, processor):
    reply = Conversation(model, processor).ask("Go.", stop_strings=["b"], **dictated(processor, "abc"))
    assert (reply.answer, reply.finished) == ("ab", False)
    model.generation_config.max_length, steps = reply.prompt_tokens + 3, Recorder()
    Conversation(model, processor).ask("Go.", logits_processor=[steps])
    assert len(steps) == 3


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (
            '<TOOLCALL>[{"name": "f", "arguments": {"a": "<TOOLCALL>[]</TOOLCALL>"}}]</TOOLCALL>',
            [{"a": "<TOOLCALL>[]</TOOLCALL>"}],
        ),
        ('<TOOLCALL> [{"name": "f"}] </TOOLCALL>\n<TOOLCALL>{"name": "g", "arguments": "x"}</TOOLCALL>', [{}, "x"]),
        ('<TOOLCALL>[{"name": "f", "argum', []),
        ('<TOOLCALL>[{"name": "f"}]', []),
        ("<TOOLCALL>[3]</TOOLCALL>", []),
    ],
)
def test_a_malformed_call_stays_in_the_answer(text, arguments):
    answer, calls = split_tool_calls(text)
    assert (answer, [call["function"]["arguments"] for call in calls]) == ("" if arguments else text, arguments)


def test_an_assistant_model_sees_the_media_of_every_turn(model, processor):
    """It is the same model, so it is always right if it sees the same."""
    assistant = checkpoints.make_model()
    assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0.0)
    rounds = count_calls(model.language_model.lm_head)
    chat = Conversation(model, processor)
    plain = Conversation(model, processor)
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "video_pruning_rate": 0.5}
    for media in ({"images": picture(0, 130, 60)}, {"videos": clip(1, 64, 64, 4)}, {}):
        want = plain.ask("This?", **media, **options)
        rounds.clear()
        assert chat.ask("This?", **media, **options, assistant_model=assistant) == want
        assert len(rounds) == 4  # the history, the generation prompt, and twice six tokens


def test_the_generation_config_may_switch_the_cache_off_and_set_the_pruning_rate(model, processor):
    video = clip(1, 64, 64, 4)
    want = Recorder()
    got = Recorder()
    Conversation(model, processor).ask(
        "?", videos=video, video_pruning_rate=0, logits_processor=[want], max_new_tokens=3
    )
    model.generation_config.use_cache = False
    model.config.llm_config.use_cache = False
    model.generation_config.video_pruning_rate = 0
    Conversation(model, processor).ask("?", videos=video, logits_processor=[got], max_new_tokens=3)
    assert_close(torch.stack(got), torch.stack(want))


@pytest.mark.parametrize("sanitize", [None, False])
def test_a_placeholder_that_the_model_writes_is_text(model, processor, sanitize):
    written = 'See <image>.\n\n<TOOLCALL>[{"name": "f", "arguments": {"html": "<video>"}}]</TOOLCALL>'
    chat = Conversation(model, processor, sanitize_control_tokens=sanitize)
    reply = chat.ask("This?", images=picture(0, 9, 9), **dictated(processor, written))
    assert (reply.answer, len(reply.tool_calls)) == ("See <image>.", 1)
    escaping = Conversation(model, processor, chat.messages)
    assert chat.ask("And?", max_new_tokens=5).answer == checked(escaping, "And?").answer
