"""Nano's published `tokenizer.json`, rebuilt byte for byte from the Tekken vocabulary that mistral-common ships."""

import base64
import hashlib
import json
import os
import shutil
from importlib import metadata

from filelock import FileLock

# Of the file in NVIDIA's BF16, FP8 and NVFP4 repos alike.
SHA256 = "db8e35444fca3a2b98e2c8e927a8f1d8b1ba9d4b349e13ce5aafdb11b6404205"
TEKKEN_FILE = "mistral_common/data/tekken_240718.json"
FIRST_WORD_ID = 1000
FIRST_ADDED_ID = 131072
NAMED_CONTROL_TOKENS = [
    "<unk>",
    "<s>",
    "</s>",
    "[INST]",
    "[/INST]",
    "[AVAILABLE_TOOLS]",
    "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]",
    "[TOOL_CALLS]",
]
NUMBERED_CONTROL_TOKENS = [f"<SPECIAL_{number}>" for number in range(len(NAMED_CONTROL_TOKENS), FIRST_WORD_ID)]
CONTROL_TOKENS = NAMED_CONTROL_TOKENS + NUMBERED_CONTROL_TOKENS
# There is no <video>, though config.json gives it the next id.
ADDED_TOKENS = ["<image>", "<img>", "</img>", "<quad>", "</quad>", "<ref>", "</ref>", "<box>", "</box>"]


def tekken_path():
    return metadata.distribution("mistral-common").locate_file(TEKKEN_FILE)


def write_tokenizer(folder, tmp_path_factory):
    """The published tokenizer.json, and a tokenizer_config.json that adds no token to it."""
    shutil.copyfile(_built_once(tmp_path_factory), folder / "tokenizer.json")
    write_tokenizer_config(folder)
    return folder


def _built_once(tmp_path_factory):
    """Building takes seconds, so the workers of one xdist run share the file."""
    run_folder = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_folder = run_folder.parent
    path = run_folder / "published_tokenizer.json"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_bytes(_build_tokenizer_json())
    return path


def _build_tokenizer_json():
    """The bytes of the file. The order of every key matters to the hash."""
    tekken = json.loads(tekken_path().read_bytes())
    words = _words(tekken)
    tokenizer = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": _added_tokens(),
        "normalizer": None,
        "pre_tokenizer": _pre_tokenizer(tekken["config"]["pattern"]),
        "post_processor": _post_processor(),
        "decoder": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True},
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": None,
            "continuing_subword_prefix": None,
            "end_of_word_suffix": None,
            "fuse_unk": False,
            "byte_fallback": False,
            "ignore_merges": True,
            "vocab": {token: token_id for token_id, token in enumerate(CONTROL_TOKENS + words)},
            "merges": _merges(words),
        },
    }
    content = json.dumps(tokenizer, indent=2, ensure_ascii=False).encode()
    digest = hashlib.sha256(content).hexdigest()
    assert digest == SHA256, "This is not the published tokenizer.json. Has mistral-common changed its Tekken file?"
    return content


def write_tokenizer_config(folder, *, lists_video=False, **more_settings):
    """NVIDIA's tokenizer_config.json has not been seen. It may add `<video>` or not, so both can be written.

    Like every file that transformers 4 wrote, this one repeats the added tokens.
    """
    tokens = _added_tokens()
    if lists_video:
        tokens.append(_special_token(FIRST_ADDED_ID + len(ADDED_TOKENS), "<video>"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "<SPECIAL_12>",
        "unk_token": "<unk>",
        "added_tokens_decoder": {token.pop("id"): token for token in tokens},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | more_settings))


def _words(tekken):
    """The vocabulary by rank, in byte-level BPE's alphabet."""
    alphabet = _byte_alphabet()
    words = []
    for entry in tekken["vocab"][: FIRST_ADDED_ID - FIRST_WORD_ID]:
        word_bytes = base64.b64decode(entry["token_bytes"])
        words.append("".join(alphabet[byte] for byte in word_bytes))
    return words


def _byte_alphabet():
    """A printable byte stands for itself. The others take the characters from 256 upwards."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {byte: chr(byte) for byte in printable}
    for index, byte in enumerate(others):
        alphabet[byte] = chr(256 + index)
    return alphabet


def _merges(words):
    """Every way to cut each word into two words, by the rank of the whole and then of the parts."""
    ranks = {word: rank for rank, word in enumerate(words)}
    merges = []
    for word in words:
        cuts = [(word[:index], word[index:]) for index in range(1, len(word))]
        pairs = [(left, right) for left, right in cuts if left in ranks and right in ranks]
        merges += sorted(pairs, key=lambda pair: (ranks[pair[0]], ranks[pair[1]]))
    return merges


def _added_tokens():
    numbered = [*enumerate(CONTROL_TOKENS), *enumerate(ADDED_TOKENS, FIRST_ADDED_ID)]
    return [_special_token(token_id, content) for token_id, content in numbered]


def _special_token(token_id, content):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, **flags, "special": True}


def _pre_tokenizer(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {"type": "Sequence", "pretokenizers": [split, to_bytes]}


def _post_processor():
    """Puts `<s>` ahead of each text."""
    first = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    second = [{"SpecialToken": {"id": "<s>", "type_id": 1}}, {"Sequence": {"id": "B", "type_id": 1}}]
    return {
        "type": "TemplateProcessing",
        "single": first,
        "pair": first + second,
        "special_tokens": {
            "</s>": {"id": "</s>", "ids": [2], "tokens": ["</s>"]},
            "<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]},
        },
    }
