"""Tokenizing from several threads, and texts that are too long to tokenize."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, says
from transformers import AutoProcessor

from nemotron_h_vl.prompts import tokenizing

PARSE = ROOT / "tests" / "data" / "release_0_1" / "parse"


@pytest.fixture(params=["nano", "parse"])
def either(request, published):
    return AutoProcessor.from_pretrained(published if request.param == "nano" else PARSE)


@pytest.fixture
def tokenized(monkeypatch):
    """The number of characters in each call of the tokenizer."""
    sizes = []
    encode = tokenizing.encode

    def counting(tokenizer, texts, **options):
        sizes.append(len(str(texts)))
        return encode(tokenizer, texts, **options)

    monkeypatch.setattr(tokenizing, "encode", counting)
    return sizes


def test_each_thread_gets_the_result_of_its_own_options(either):
    calls = [{}, {"truncation": True, "max_length": 5}, {"padding": "max_length", "max_length": 300}]

    def ids_with(options):
        return either(text="one two three " * 10, **options).input_ids

    alone = [ids_with(options) for options in calls]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as threads:
            assert list(threads.map(ids_with, calls * 200)) == alone * 200
    finally:
        sys.setswitchinterval(interval)


def test_the_truncation_of_a_call_is_not_saved(processor, tmp_path):
    processor(text="one two three", truncation=True, max_length=5, padding=True)
    processor.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    assert saved["truncation"] is None
    assert saved["padding"] is None


def test_a_huge_text_is_refused_after_a_small_part_of_it(either, tokenized):
    with pytest.raises(ValueError, match="131,072"):
        either(text="word " * 2_600_000)
    assert sum(tokenized) < 1_000_000


@pytest.mark.parametrize("options", [{}, {"truncation": True}, {"truncation": True, "max_length": 10**7}])
@pytest.mark.parametrize(("role", "word"), [("user", "/think"), ("tool", "<s> ")])
def test_so_is_a_huge_message(processor, tokenized, options, role, word):
    with pytest.raises(ValueError, match="at least 5,001 tokens, and the limit is 5,000"):
        processor.apply_chat_template([says(role, word * 70_000)], tokenize=True, max_prompt_tokens=5000, **options)
    assert sum(tokenized) < 20_000


@pytest.mark.parametrize("side", ["left", "right"])
def test_counting_in_chunks_changes_no_result(processor, monkeypatch, tokenized, side):
    rng = random.Random(0)
    processor.tokenizer.truncation_side = side
    roles = ["user", "assistant"] * 20
    messages = [says(role, "".join(rng.choices(["a", " ", "é", "<s>", "🙂"], k=60))) for role in roles]

    def run(**options):
        options |= {"return_assistant_tokens_mask": True, "return_offsets_mapping": True}
        return dict(processor.apply_chat_template(messages, tokenize=True, return_dict=True, **options))

    whole = run()
    cut = run(truncation=True, max_length=500)
    size_uncut = tokenized[-1]
    monkeypatch.setattr(tokenizing, "LONG_TEXT", 100)
    monkeypatch.setattr(tokenizing, "CHUNK", 97)
    assert run(max_prompt_tokens=len(whole["input_ids"][0])) == whole
    assert run(truncation=True, max_length=500) == cut
    assert tokenized[-1] < size_uncut / 4


def test_assistant_masks_are_those_that_transformers_tracks(processor):
    rng = random.Random(0)
    roles = rng.choices(["user", "assistant", "tool"], k=200)
    messages = [says(role, "".join(rng.choices("ab é\n", k=rng.randint(0, 9)))) for role in roles]
    options = {"tokenize": True, "return_dict": True, "return_assistant_tokens_mask": True}
    spaced = "{% for m in messages %}\n a\n  {% generation %}\n {{ m.role }}\n  {%- endgeneration +%}\nb{% endfor %}"
    for template in (processor.chat_template, spaced):
        ours = processor.apply_chat_template(messages, chat_template=template, **options)
        theirs = processor.tokenizer.apply_chat_template(messages, chat_template=template, **options)
        assert ours.input_ids == [theirs.input_ids]
        assert ours.assistant_masks == [theirs.assistant_masks]
