"""Checks with known answers for the published weights: `make test-published MODEL=... PARSE_MODEL=...`.

When neither is given, as in `make test`, the same checks are rehearsed on toy models.
"""

import copy
import os
from contextlib import contextmanager
from random import Random

import pytest
import torch
from support import chat_inputs, checkpoints, says
from support.known_answers import LINES, draw_page, reading_questions, scene_questions, teach_reading, toy_parse
from transformers import AutoModel, AutoProcessor

from nemotron_h_vl import Conversation, demo, register
from nemotron_h_vl.demo.scenes import pan
from nemotron_h_vl.documents import ModelParser

NANO = os.environ.get("PUBLISHED_NANO")
PARSE = os.environ.get("PUBLISHED_PARSE")
IS_REHEARSAL = not NANO and not PARSE
PASS_MARK = 0.75  # a model that ignores the pictures gets a third at best
SHORT_ANSWER = {"max_new_tokens": 48, "do_sample": False}

pytestmark = pytest.mark.slow
both_settings = pytest.mark.parametrize("align_corners", [True, False], ids=["as published", "as in vLLM"])
only_in_rehearsal = pytest.mark.skipif(not IS_REHEARSAL, reason="tests the checks themselves")


def load(name):
    register()
    model = AutoModel.from_pretrained(name, device_map="auto" if torch.cuda.is_available() else None)
    return model, AutoProcessor.from_pretrained(name)


@pytest.fixture(scope="module")
def nano():
    if not NANO and not IS_REHEARSAL:
        pytest.skip("needs MODEL")
    return load(NANO or demo.CHECKPOINT)


@pytest.fixture(scope="module")
def reader(nano):
    model, processor = nano
    return nano if NANO else (teach_reading(copy.deepcopy(model), processor), processor)


@pytest.fixture(scope="module")
def parse():
    if not PARSE and not IS_REHEARSAL:
        pytest.skip("needs PARSE_MODEL")
    return load(PARSE) if PARSE else toy_parse()


@contextmanager
def resampling(model, align_corners):
    """Switches the loaded model, because loading the 12B model again takes minutes."""
    config = model.vision_model.config
    before = config.align_corners
    config.align_corners = align_corners
    try:
        yield
    finally:
        config.align_corners = before


def ask_in_batches(model, processor, questions):
    """The prompts differ in length, so this runs padding too."""
    chats = [[says("user", {"type": "image", "image": question.image}, question.text)] for question in questions]
    replies = []
    for start in range(0, len(chats), 4):
        inputs = chat_inputs(processor, chats[start : start + 4]).to(model.device)
        new_ids = model.generate(**inputs, **SHORT_ANSWER)[:, inputs.input_ids.shape[1] :]
        replies += processor.batch_decode(new_ids, skip_special_tokens=True)
    return replies


def grade(questions, replies):
    """Prints every reply, and returns the share that is right."""
    right = 0
    print()
    for question, reply in zip(questions, replies, strict=True):
        is_right = question.is_answered_by(reply)
        right += is_right
        print(f"  {'right' if is_right else 'WRONG'}  {question.text} ({question.answer})  {reply!r}")
    return right / len(questions)


@both_settings
def test_colours_and_shapes(nano, align_corners):
    questions = scene_questions()
    with resampling(nano[0], align_corners):
        assert grade(questions, ask_in_batches(*nano, questions)) >= PASS_MARK


@both_settings
def test_rendered_text(reader, align_corners):
    questions = reading_questions()
    with resampling(reader[0], align_corners):
        assert grade(questions, ask_in_batches(*reader, questions)) >= PASS_MARK


@pytest.mark.parametrize("rate", [0.0, 0.7], ids=["whole", "pruned"])
def test_short_videos(nano, rate):
    questions = scene_questions()[:8:2]
    replies = []
    for seed, question in enumerate(questions):
        frames = pan(question.image, Random(seed))
        reply = Conversation(*nano, fps=2).ask(question.text, videos=[frames], video_pruning_rate=rate, **SHORT_ANSWER)
        replies.append(reply.answer)
    assert grade(questions, replies) >= PASS_MARK


def test_a_second_turn_from_the_cache_with_reasoning(nano):
    first, second = scene_questions()[:2]
    chat = Conversation(*nano)
    plain = chat.ask(first.text, images=first.image, **SHORT_ANSWER)
    reasoned = chat.ask(second.text, think=True, max_new_tokens=2048, do_sample=False)
    assert grade([first, second], [plain.answer, reasoned.answer]) == 1
    assert reasoned.reasoning
    assert reasoned.finished
    assert reasoned.reused_tokens > plain.prompt_tokens / 2


@pytest.mark.parametrize("use_mtp", [False, True], ids=["plain", "speculative"])
def test_a_page(parse, use_mtp):
    image, boxes = draw_page()
    (page,) = ModelParser(*parse, max_new_tokens=200, use_mtp=use_mtp).parse(image).pages
    print("", *page.blocks, sep="\n  ")
    assert not page.cut_off
    assert [block.text.strip("#* ") for block in page.blocks] == [text for _, text, _, _ in LINES]
    for block, box in zip(page.blocks, boxes, strict=True):
        assert block.box == pytest.approx(box, abs=40)


@only_in_rehearsal
def test_a_model_that_cannot_see_or_read_fails(nano):
    questions = scene_questions()
    blind = [question._replace(image=questions[0].image) for question in questions]
    assert grade(questions, ask_in_batches(*nano, blind)) < PASS_MARK
    assert grade(reading_questions(), ask_in_batches(*nano, reading_questions())) == 0


@only_in_rehearsal
def test_the_switch_reaches_the_vision_encoder():
    """The demo model's position table has the size of a tile, so it is this model that resamples one."""
    model = checkpoints.make_model()
    size = model.config.force_image_size
    tile = torch.ones(1, 3, size, size)
    with resampling(model, False):
        switched = model.extract_feature(tile)
    assert not torch.allclose(switched, model.extract_feature(tile), atol=1e-3)
