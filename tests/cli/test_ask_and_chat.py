"""The flags of `ask` and `chat`, PDFs, stdin, and the commands of a chat."""

import io
import json
import re
import shlex
import shutil
from importlib import metadata

import jsonschema
import pytest
import torch
from peft import LoraConfig, get_peft_model
from PIL import Image
from support import assert_close, chat_inputs, clip, picture, run_python, says
from support.drawn_pages import grey_pdf
from support.video_samples import write_video
from transformers import AutoModel
from transformers.utils import logging

from nemotron_h_vl import NemotronH_Nano_VL_V2, demo
from nemotron_h_vl.cli.arguments import parse_arguments
from nemotron_h_vl.cli.main import main
from nemotron_h_vl.cli.models import ChatModel
from nemotron_h_vl.cli.pages import Pages

SCENE = str(demo.SCENE)
COLOUR = "What colour is the square?"
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["Red", "Blue"]}},
    "required": ["colour"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ask(capsys):
    def run(*arguments, model="demo", status=0):
        assert main(["ask", *map(str, arguments), f"--model={model}"]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def chat(monkeypatch, capsys):
    def run(lines, *arguments, status=0):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines) + "\n"))
        assert main(["chat", *arguments, "--model=demo"]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def prompts(monkeypatch):
    """The ids that each call of `generate` was given."""
    seen = []
    generate = NemotronH_Nano_VL_V2.generate

    def noting(self, ids, **options):
        seen.append(ids[0].tolist())
        return generate(self, ids, **options)

    monkeypatch.setattr(NemotronH_Nano_VL_V2, "generate", noting)
    return seen


def pipe_in(monkeypatch, content):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))


def test_a_system_prompt_a_temperature_and_a_seed_give_what_generate_does(ask, published, model, processor):
    inputs = chat_inputs(processor, [says("system", "Be brief."), says("user", "Why?")])
    torch.manual_seed(7)
    tokens = model.generate(**inputs, do_sample=True, temperature=1.5, top_p=0.95, top_k=0, max_new_tokens=8)
    wanted = processor.decode(tokens[0, inputs.input_ids.shape[1] :]).strip()
    flags = ["--system=Be brief.", "--temperature=1.5", "--seed=7", "--max-new-tokens=8", "--json"]
    assert json.loads(ask("Why?", *flags, model=published).out) == {
        "answer": wanted,
        "finished": False,
        "prompt_tokens": inputs.input_ids.shape[1],
        "completion_tokens": 8,
    }


def test_the_reasoning_can_be_hidden_or_cut_short(ask):
    assert ask(COLOUR, SCENE, "--think", "--temperature=0", "--hide-reasoning").out == "Blue.\n"
    shown = ask(COLOUR, SCENE, "--thinking-budget=5", "--temperature=0", "--max-new-tokens=20").out
    assert shown.startswith("<think>\nI see a red circle\n</think>")


def test_a_schema_as_windows_saves_it_holds_after_the_reasoning(ask, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA, indent=2), encoding="utf-16", newline="\r\n")
    reply = json.loads(ask(COLOUR, SCENE, "--schema=schema.json", "--think", "--temperature=0", "--json").out)
    assert reply["reasoning"] == "I see a red circle and a blue square."
    jsonschema.validate(reply["parsed"], SCHEMA)
    assert json.loads(reply["answer"]) == reply["parsed"]
    assert "cut off" in ask(COLOUR, SCENE, "--schema=schema.json", "--max-new-tokens=2", status=1).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "not a JSON schema"),
        ('{"type": "cat"}', "cannot be enforced: Invalid type: cat"),
        ('{"colour": "string"}', "only the keys ['colour']"),
        ('{"type": "json_schema", "json_schema": {"schema": {"properties": {}}}}', 'has no "type"'),
    ],
)
def test_a_bad_schema_gets_one_line_before_the_weights_are_loaded(ask, tmp_path, text, message):
    (tmp_path / "schema.json").write_text(text)
    (line,) = ask("What?", "--schema=schema.json", status=1).err.splitlines()
    assert message in line


def test_stdin_holds_the_question_or_a_file(ask, monkeypatch):
    pipe_in(monkeypatch, f"\ufeff{COLOUR}\r\n".encode())
    assert ask("-", SCENE).out == "Blue.\n"
    pipe_in(monkeypatch, demo.SCENE.read_bytes())
    assert ask(COLOUR, "--temperature=0", "-").out == "Blue.\n"
    pipe_in(monkeypatch, b"\n")
    assert "stdin is empty" in ask("-", status=1).err


@pytest.mark.parametrize("arguments", [["ask", "-", "-"], ["chat", "-"], ["ask", "?", "--temperature=-1"]])
def test_wrong_arguments(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"nemotron-h-vl {metadata.version('nemotron-h-vl')}\n"


@pytest.mark.parametrize("name", ["pages.pdf", "pages.tif"])
def test_the_chosen_pages_are_the_images(ask, name):
    blank = Image.new("RGB", (64, 64), "white")
    blank.save(name, save_all=True, append_images=[Image.open(demo.SCENE).convert("RGB"), blank])
    assert ask("What is in the picture?", name, "--pages=2").out == "A red circle and a blue square.\n"
    assert "3 image(s)" in ask("What?", name, "--max-new-tokens=1").err


def test_too_many_pages_are_refused_before_one_is_drawn(ask, tmp_path, monkeypatch):
    monkeypatch.setattr(Pages, "read", lambda *_: pytest.fail("drawn"))
    pdf = grey_pdf(tmp_path / "a.pdf", *range(20))
    assert "choose fewer with --pages" in ask("What?", pdf, "--max-prompt-tokens=100", status=1).err
    assert "no page 21" in ask("What?", pdf, "--pages=21-", status=1).err
    assert "--pages is for a PDF" in ask("What?", SCENE, "--pages=1", status=1).err


def test_a_folder_is_a_video_and_points_to_batch(ask, tmp_path):
    for number in range(2):
        shutil.copy(demo.SCENE, tmp_path / f"{number}.png")
    assert re.search(r"frames of one video.*nemotron-h-vl batch.*1 video\(s\)", ask(COLOUR, ".").err, re.DOTALL)


def test_loading_shows_no_raw_bar(ask, monkeypatch):
    monkeypatch.setattr(logging, "_tqdm_active", True)
    assert "%|" not in ask(COLOUR, SCENE).err


@pytest.mark.slow
def test_a_mistyped_name_is_reported_without_torch(tmp_path):
    code = """if True:
        import sys
        from nemotron_h_vl.cli.main import main
        print([main(command.split()) for command in sys.argv[1:]], "torch" in sys.modules)
        sys.modules["nemotron_h_vl.cli.ask"] = None
        main(["ask", "What?"])
    """
    commands = ["ask ? absent", "chat absent", "tiles absent", "batch ? absent --output=out", "chat --resume=absent"]
    commands += ["ask ? --schema=absent", "ask ? --model=./absent", "ask ? --adapter=./absent"]
    commands += ["serve --model=./absent"]
    done = run_python("-c", code, *commands, cwd=tmp_path, check=False)
    assert done.stdout == f"{[1] * 9} False\n"
    assert done.stderr.count("absent") == 9
    assert done.stderr.splitlines()[9] == "Starting PyTorch"


@pytest.mark.filterwarnings("ignore:(Setting `save_embedding_layers`|Found unexpected)")
@pytest.mark.parametrize("kind", ["plain", "added tokens", "packed"])
def test_an_adapter_gives_the_logits_that_it_was_saved_with(published, processor, tmp_path, kind):
    base = published
    if kind == "packed":
        base = tmp_path / "packed"
        assert main(["export", str(published), str(base), "--quantize=fp8"]) == 0
    model = AutoModel.from_pretrained(base)
    if kind == "added tokens":
        processor.tokenizer.add_tokens(["<cat>"])
        model.resize_token_embeddings(267, mean_resizing=False)
        processor.save_pretrained("adapter")
    lora = LoraConfig(target_modules=["in_proj", "qkv"], init_lora_weights=False, lora_dropout=0.5)
    tuned = get_peft_model(model, lora).eval()
    tuned.save_pretrained("adapter")
    inputs = processor(picture(0, 64, 64), "<image> a <cat>?", return_tensors="pt")

    args = parse_arguments(["ask", "?", f"--model={base}", "--adapter=adapter"])
    args.response_format = None
    chosen = ChatModel(args)
    assert len(chosen.processor.tokenizer) == len(processor.tokenizer)
    with torch.no_grad():
        assert_close(chosen.load()(**inputs).logits, tuned(**inputs).logits, 1e-3)


def test_undo_and_system_give_the_prompt_of_a_chat_that_began_so(chat, prompts):
    shown = chat(["/system Be long.", "What shape is red?", "/undo", "/system Be brief.", COLOUR], SCENE)
    chat([COLOUR], SCENE, "--system=Be brief.")
    chat(["/system", COLOUR], SCENE, "--system=Be brief.")
    chat([COLOUR], SCENE)
    assert prompts[1] == prompts[2] != prompts[3] == prompts[4]
    assert "1 file(s) will go" in shown.err
    assert "no message to take back" in chat(["/undo"], status=1).err


@pytest.mark.parametrize("name", ["a.png", "a.pdf", "a.mp4", "frames"])
def test_a_saved_chat_goes_on_as_if_never_left(chat, prompts, tmp_path, name):
    scene = Image.open(demo.SCENE).convert("RGB")
    if name == "a.mp4":
        write_video(tmp_path / name, list(clip(0, 64, 64, 4)))
    elif name == "frames":
        (tmp_path / name).mkdir()
        scene.save("frames/1.png")
    else:
        scene.save(name)
    unbroken = chat([COLOUR, "/save my chat.json", "What shape is red?"], name, "--system=Look.", "--json").out
    if name != "frames":
        (tmp_path / name).unlink()
    resumed = chat(["What shape is red?", "/save"], "--resume=my chat.json", "--json").out
    assert prompts[2] == prompts[1]
    assert resumed.splitlines() == unbroken.splitlines()[1:]
    assert len(json.loads((tmp_path / "my chat.json").read_text())["messages"]) == 5


def test_the_command_that_goes_on_from_a_saved_chat_can_be_pasted(chat):
    command = chat(["/system Hello.", "/save my chat.json"]).err.splitlines()[-1]
    assert shlex.split(command)[-2:] == ["--resume", "my chat.json"]


def test_saving_replaces_no_other_file_and_resuming_names_a_bad_one(chat, tmp_path):
    notes = tmp_path / "notes.json"
    notes.write_text('{"messages": [{"role": "user", "content": 5}]}')
    assert "exists" in chat(["/system Hello.", "/save notes.json"], status=1).err
    assert "notes.json: A message is malformed" in chat([], "--resume=notes.json", status=1).err
