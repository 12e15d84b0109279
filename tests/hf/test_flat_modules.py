import pytest

from nemotron_h_vl.hf.flat_modules import flatten

MODEL = """from torch import nn

from nemotron_h_vl.layers.head import (
    Head,
)


def café():
    from nemotron_h_vl.media.video_io import load
"""
FLAT_MODEL = """from torch import nn

from .layers_head import (
    Head,
)


def café():
    from .video_io import load
"""


def write(package, modules, newline="\n"):
    for name, text in modules.items():
        (package / name).parent.mkdir(exist_ok=True)
        (package / name).write_text(text, encoding="utf-8", newline=newline)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_imports_are_followed_and_rewritten_to_the_same_bytes_from_any_checkout(tmp_path, newline):
    modules = {
        "nano/modeling_toy.py": MODEL,
        "layers/head.py": "from nemotron_h_vl.nano.modeling_toy import nn\n",
        "layers/unused.py": "",
        "media/video_io.py": "",
    }
    write(tmp_path, modules, newline)
    assert flatten(tmp_path, ["nano.modeling_toy"]) == {
        "modeling_toy.py": FLAT_MODEL.encode(),
        "layers_head.py": b"from .modeling_toy import nn\n",
        "video_io.py": b"",
    }


@pytest.mark.parametrize("pair", [("a.modeling_x", "b.modeling_x"), ("a_b.c", "a.b_c"), ("a.B_c", "a_b.c")])
def test_two_modules_with_one_flat_name_are_refused(tmp_path, pair):
    write(tmp_path, {f"{module.replace('.', '/')}.py": "" for module in pair})
    with pytest.raises(ValueError, match="would both be saved as"):
        flatten(tmp_path, pair)
