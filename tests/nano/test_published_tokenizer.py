"""The published tokenizer.json, with a small model that has the published vocabulary, token ids and tile size.

Ids are held to mistral-common's own Tekken tokenizer, which runs on tiktoken and reads every character as plain text.
"""

import io
import json
import random
import shutil
from pathlib import Path

import pytest
import sklearn.datasets
import torch
import transformers
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from support import PACKAGE, ROOT, chat_inputs, checkpoints, clip, picture, published_tokenizer, run_python, says
from support.dictation import dictated
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, pipeline

from nemotron_h_vl import ChatCollator, Conversation, NemotronH_Nano_VL_V2
from nemotron_h_vl.cli.main import main

pytestmark = pytest.mark.slow

BOS = 1
SYSTEM = 10
TURN = 11
END_OF_TURN = 12
IMAGE = 131072
IMAGE_START = 131073
IMAGE_END = 131074
QUAD = 131075
QUAD_END = 131076
REF = 131077
REF_END = 131078
BOX = 131079
BOX_END = 131080
VIDEO = 131081
DOG = 63524
VOCABULARY_SIZE = 132096
TOKENS_PER_TILE = 256

OPENING = [BOS, SYSTEM, "System\n\n"]
GENERATION_PROMPT = [TURN, "Assistant\n<think></think>"]
GROUNDED = "<ref>dog</ref><box>[[1, 2, 3, 4]]</box><quad>5</quad>"
GROUNDED_PIECES = [REF, DOG, REF_END, BOX, "[[1, 2, 3, 4]]", BOX_END, QUAD, "5", QUAD_END]
PHOTOGRAPH = Path(sklearn.datasets.__file__).parent / "images" / "china.jpg"


@pytest.fixture(scope="module")
def tekken():
    return Tekkenizer.from_file(published_tokenizer.tekken_path())


@pytest.fixture(scope="module")
def ids_of(tekken):
    """Pieces -> ids. A string is plain text, and a number is an id."""

    def encode(*pieces):
        ids = []
        for piece in pieces:
            ids += tekken.encode(piece, bos=False, eos=False) if isinstance(piece, str) else [piece]
        return ids

    return encode


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Laid out as NVIDIA's repo is, with the ids and the tile size of this repository's config.json."""
    full_size = json.loads((ROOT / "config.json").read_text())
    config = checkpoints.make_config(vocab_size=full_size["llm_config"]["vocab_size"], eos_token_id=END_OF_TURN)
    for key in ("img_context_token_id", "video_context_token_id", "eos_token_id", "force_image_size"):
        setattr(config, key, full_size[key])
    folder = checkpoints.write_published(tmp_path_factory.mktemp("published_tokenizer"), config)
    update_json(folder / "preprocessor_config.json", image_size=full_size["force_image_size"])
    return published_tokenizer.write_tokenizer(folder, tmp_path_factory)


@pytest.fixture(scope="module")
def processor(published):
    return AutoProcessor.from_pretrained(published)


@pytest.fixture(scope="module")
def model(published):
    return AutoModelForImageTextToText.from_pretrained(published)


@pytest.fixture(scope="module")
def exported(published, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "model"
    assert main(["export", str(published), str(folder)]) == 0
    return folder


@pytest.fixture
def checkout(published, tmp_path):
    """This repository with the small model's settings, and the weights and the tokenizer put beside them."""
    folder = tmp_path / "checkout"
    shutil.copytree(PACKAGE, folder / "src" / PACKAGE.name)
    ours = [*ROOT.glob("*.py"), *ROOT.glob("*.json"), ROOT / "chat_template.jinja"]
    theirs = [*published.glob("tokenizer*"), published / "model.safetensors"]
    for file in ours + theirs:
        shutil.copy(file, folder)
    small = json.loads((published / "config.json").read_text())
    auto_map = json.loads((ROOT / "config.json").read_text())["auto_map"]
    (folder / "config.json").write_text(json.dumps(small | {"auto_map": auto_map}))
    return folder


@pytest.fixture
def says_grounded(processor, monkeypatch):
    """Every model answers with `GROUNDED`."""
    generate = NemotronH_Nano_VL_V2.generate

    def generate_grounded(model, *args, **options):
        return generate(model, *args, **(options | dictated(processor, f"{GROUNDED}\n<SPECIAL_12>")))

    monkeypatch.setattr(NemotronH_Nano_VL_V2, "generate", generate_grounded)


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def prompt_ids(processor, messages, **options):
    return chat_inputs(processor, messages, **options).input_ids[0].tolist()


def assert_needs_no_repair(tokenizer):
    ids = [REF, DOG, REF_END, VIDEO]
    assert tokenizer.encode("<ref>dog</ref><video>", add_special_tokens=False) == ids
    assert tokenizer.decode(ids, skip_special_tokens=True) == "<ref>dog</ref>"
    assert tokenizer.convert_ids_to_tokens(ids[:3], skip_special_tokens=True) == ["<ref>", "dog", "</ref>"]
    assert len(tokenizer) == VIDEO + 1


@torch.no_grad()
def continuation_by_transformers(model, ids, pixel_values, count):
    """Greedy tokens from transformers' own NemotronH, without a cache. Only the image's features are ours."""
    settings = checkpoints.LANGUAGE | {"vocab_size": VOCABULARY_SIZE, "time_step_min": 1e-9}  # 5.17 clamps to it
    oracle = transformers.NemotronHForCausalLM(transformers.NemotronHConfig(**settings)).eval()
    weights = model.language_model.state_dict()
    oracle.load_state_dict({name.replace("backbone.", "model."): tensor for name, tensor in weights.items()})
    features = model.extract_feature(pixel_values).flatten(0, 1)
    new_ids = []
    for _ in range(count):
        sequence = torch.tensor([ids + new_ids])
        embeddings = oracle.get_input_embeddings()(sequence)
        embeddings[sequence == IMAGE] = features
        logits = oracle(inputs_embeds=embeddings, use_cache=False, logits_to_keep=1).logits
        new_ids.append(int(logits[0, -1].argmax()))
    return new_ids


def test_a_photograph_gives_the_same_text_by_all_three_routes(
    published, checkout, exported, model, processor, tekken, ids_of, tmp_path
):
    question = "Where is the <ref>pagoda</ref>?"
    image_tokens = [IMAGE] * 7 * TOKENS_PER_TILE  # 640 x 427 pixels make 3 x 2 tiles and a thumbnail
    user_turn = [
        TURN,
        "User\n",
        IMAGE_START,
        *image_tokens,
        IMAGE_END,
        "\nWhere is the ",
        REF,
        "pagoda",
        REF_END,
        "?\n",
    ]
    ids = ids_of(*OPENING, *user_turn, *GENERATION_PROMPT)
    pixel_values = processor(images=PHOTOGRAPH).pixel_values
    new_ids = continuation_by_transformers(model, ids, pixel_values, 8)
    assert continuation_by_transformers(model, ids, pixel_values.flip(0), 8) != new_ids  # so the pixels matter
    spelled_ids = [token for token in new_ids if token <= VIDEO]  # the head's last rows are padding, without a text

    for folder, route in ((checkout, "remote"), (published, "registered"), (exported, "remote")):
        done = run_python("-m", "support.describe_photograph", folder, route, PHOTOGRAPH, question, cwd=tmp_path)
        package = "nemotron_h_vl" if route == "registered" else "transformers_modules"
        assert json.loads(done.stdout) == {
            "prompt_ids": ids,
            "new_ids": new_ids,
            "answer": tekken.decode(spelled_ids),
            "packages": [package, package],
        }


def test_the_template_gives_one_bos_and_the_published_turn_tokens(processor, ids_of):
    call = {"name": "add", "arguments": {"to": "é"}}
    messages = [
        says("system", "Be kind. /think"),
        says("user", "Add 12."),
        says("assistant", "On it.", tool_calls=[call]),
        says("tool", "3"),
    ]
    want = ids_of(
        *[BOS, SYSTEM, "System\nBe kind.\n"],
        *[TURN, "User\nAdd 12.\n"],
        *[TURN, f"Assistant\nOn it.\n\n<TOOLCALL>[{json.dumps(call, ensure_ascii=False)}]</TOOLCALL>\n"],
        *[END_OF_TURN, "\n"],
        *[TURN, "User\n<TOOL_RESPONSE>[3]</TOOL_RESPONSE>\n"],
        *[TURN, "Assistant\n<think>\n"],
    )
    assert prompt_ids(processor, messages) == want
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    assert processor(text=prompt).input_ids == [want]


def test_escaped_control_tokens_get_the_ids_of_plain_text(processor, ids_of):
    controls = [*published_tokenizer.NAMED_CONTROL_TOKENS, "<SPECIAL_11>", "<SPECIAL_999>"]
    controls += ["<image>", "<img>", "</img>", "<video>"]
    others = [" ", "  ", "\n", "the", ">", "<", "[", "]", "/", "é", "12", "🙂", "中"]
    rng = random.Random(0)
    texts = ["a" + "".join(rng.choices(controls + others, k=8)) + "z" for _ in range(300)]
    rows = processor.apply_chat_template([[says("user", text)] for text in texts], tokenize=True)
    assert rows == [ids_of(*OPENING, TURN, f"User\n{text}\n") for text in texts]


@pytest.mark.parametrize("side", ["left", "right"])
def test_assistant_masks_mark_each_answer_and_its_end(processor, ids_of, side):
    image = {"type": "image", "image": picture(0, 9, 9)}
    long = [says("user", image, "<s>?"), says("assistant", "Né <s>🙂."), says("user", "And?"), says("assistant", "Two")]
    short = [says("user", "Hi"), says("assistant", GROUNDED)]
    inputs = chat_inputs(processor, [long, short], return_assistant_tokens_mask=True, padding_side=side)
    answers = [ids[mask.bool()].tolist() for ids, mask in zip(inputs.input_ids, inputs.assistant_masks, strict=True)]
    assert answers == [
        ids_of("Né <s>🙂.\n", END_OF_TURN, "Two\n", END_OF_TURN),
        ids_of(*GROUNDED_PIECES, "\n", END_OF_TURN),
    ]


@pytest.mark.parametrize("packed", [False, True])
def test_the_collator_labels_grounding_tokens_and_joins_no_answer_to_its_prompt(processor, ids_of, packed):
    assert ids_of("</think>(a)") != ids_of("</think>", "(a)")
    rows = [{"messages": [says("user", "What?"), says("assistant", answer)]} for answer in ("<ref>dog</ref>", "(a)")]
    batch = ChatCollator(processor, packed=packed)(rows)
    prompt = ids_of(*OPENING, TURN, "User\nWhat?\n", *GENERATION_PROMPT)
    first = ids_of(REF, DOG, REF_END, "\n", END_OF_TURN)
    second = ids_of("(a)\n", END_OF_TURN)
    assert batch["labels"][batch["labels"] != -100].tolist() == first + second
    unpadded = batch["input_ids"][0] if packed else batch["input_ids"][batch["attention_mask"].bool()]
    assert unpadded.tolist() == ids_of(*prompt, *first, "\n", *prompt, *second, "\n")


def test_a_video_gets_the_id_that_the_model_looks_for(model, processor, ids_of):
    inputs = chat_inputs(processor, [says("user", {"type": "video", "video": clip(0, 40, 30, 2)}, "What?")], fps=2)
    frame = [IMAGE_START, *[VIDEO] * TOKENS_PER_TILE, IMAGE_END]
    assert inputs.input_ids[0].tolist() == ids_of(
        *OPENING,
        *[TURN, "User\nThis is a video:\nFrame 1 sampled at 0.00 seconds: ", *frame],
        *["\nFrame 2 sampled at 0.50 seconds: ", *frame],
        *["\n\nWhat?\n", *GENERATION_PROMPT],
    )
    logits = model(**inputs, logits_to_keep=1).logits
    inputs["pixel_values_videos"] = inputs["pixel_values_videos"].flip(0)
    assert not torch.allclose(model(**inputs, logits_to_keep=1).logits, logits, atol=1e-3)


def test_the_video_token_is_not_given_another_id(published):
    with pytest.raises(ValueError, match=r"no <video> token.* the id 131082, .* expects 131081"):
        AutoProcessor.from_pretrained(published, pad_token="<pad>")  # which takes 131081


def test_a_config_with_another_video_id_is_not_run_without_the_video(model, processor, monkeypatch):
    monkeypatch.setattr(model, "video_context_token_id", VIDEO + 1)
    monkeypatch.setattr(model.config, "video_context_token_id", VIDEO + 1)
    with pytest.raises(ValueError, match="video"):
        model(**processor(text="<video>", videos=clip(0, 9, 9, 1), return_tensors="pt"))


def test_side_files_that_list_the_video_and_grounding_tokens_change_nothing(published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "theirs", ignore=shutil.ignore_patterns("*.safetensors"))
    special = published_tokenizer.ADDED_TOKENS
    published_tokenizer.write_tokenizer_config(folder, lists_video=True, additional_special_tokens=special)
    processor = AutoProcessor.from_pretrained(folder)
    assert_needs_no_repair(processor.tokenizer)
    processor.save_pretrained(tmp_path / "saved")
    assert_needs_no_repair(AutoTokenizer.from_pretrained(tmp_path / "saved"))


def test_an_export_has_the_published_vocabulary_and_needs_no_processor(published, exported):
    assert_needs_no_repair(AutoTokenizer.from_pretrained(exported))
    theirs = json.loads((published / "tokenizer.json").read_bytes())
    ours = json.loads((exported / "tokenizer.json").read_bytes())
    assert [key for key in theirs if ours[key] != theirs[key]] == ["added_tokens"]
    changed = [token["id"] for token in ours["added_tokens"] if token not in theirs["added_tokens"]]
    assert changed == [QUAD, QUAD_END, REF, REF_END, BOX, BOX_END, VIDEO]


@pytest.mark.parametrize("sanitize", [True, False])
def test_grounding_tokens_are_single_tokens_in_every_role(processor, ids_of, sanitize):
    messages = [says(role, GROUNDED) for role in ("system", "user", "assistant", "tool")]
    assert prompt_ids(processor, messages, sanitize_control_tokens=sanitize) == ids_of(
        *[BOS, SYSTEM, "System\n", *GROUNDED_PIECES, "\n"],
        *[TURN, "User\n", *GROUNDED_PIECES, "\n"],
        *[TURN, "Assistant\n", *GROUNDED_PIECES, "\n", END_OF_TURN, "\n"],
        *[TURN, "User\n<TOOL_RESPONSE>[", *GROUNDED_PIECES, "]</TOOL_RESPONSE>\n"],
        *GENERATION_PROMPT,
    )


def test_skipping_special_tokens_keeps_grounding_tokens(processor, ids_of):
    ids = ids_of(BOS, IMAGE_START, IMAGE, VIDEO, IMAGE_END, *GROUNDED_PIECES, END_OF_TURN)
    assert processor.decode(ids, skip_special_tokens=True) == GROUNDED
    assert processor.batch_decode([ids], skip_special_tokens=True) == [GROUNDED]


def test_a_conversation_returns_grounding_tokens_and_reads_them_back(model, processor, ids_of):
    chat = Conversation(model, processor)
    first = chat.ask("Where?", **dictated(processor, f"{GROUNDED}\n<SPECIAL_12>"))
    assert (first.answer, first.finished) == (GROUNDED, True)

    second = chat.ask("Sure?", max_new_tokens=4)
    first_turn = ids_of(*OPENING, TURN, "User\nWhere?\n")
    answer = ids_of(TURN, "Assistant\n", *GROUNDED_PIECES, "\n", END_OF_TURN, "\n")
    ids = ids_of(*first_turn, *answer, TURN, "User\nSure?\n", *GENERATION_PROMPT)
    assert (second.prompt_tokens, second.reused_tokens) == (len(ids), len(first_turn))
    fresh = model.generate(torch.tensor([ids]), max_new_tokens=4)[0, len(ids) :]
    assert second.answer == processor.decode(fresh).strip()


@pytest.mark.usefixtures("says_grounded")
@pytest.mark.parametrize("command", [["ask", "Where?"], ["chat"]], ids=["ask", "chat"])
def test_the_commands_print_grounding_tokens(published, command, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Where?\n"))
    assert main([*command, "--model", str(published)]) == 0
    assert capsys.readouterr().out == f"{GROUNDED}\n"


@pytest.mark.usefixtures("says_grounded")
def test_the_pipeline_returns_grounding_tokens(published):
    pipe = pipeline("image-text-to-text", published, device="cpu")
    (output,) = pipe(text=[says("user", "Where?")], return_full_text=False)
    assert output["generated_text"] == f"{GROUNDED}\n"


@pytest.mark.usefixtures("says_grounded")
def test_reference_records_grounding_tokens(published, ids_of, tmp_path):
    case = {"messages": [{"role": "user", "content": "<ref>dog</ref>"}]}
    (tmp_path / "cases.jsonl").write_text(json.dumps(case))
    files = [str(tmp_path / "cases.jsonl"), str(tmp_path / "reference.jsonl")]
    assert main(["reference", *files, "--model", str(published)]) == 0
    record = json.loads((tmp_path / "reference.jsonl").read_text())
    assert record["prompt_token_ids"] == ids_of(*OPENING, TURN, "User\n", REF, DOG, REF_END, "\n", *GENERATION_PROMPT)
    assert record["token_ids"] == ids_of(*GROUNDED_PIECES, "\n", END_OF_TURN)
