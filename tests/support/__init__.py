"""Inputs and helpers that several test files use."""

import base64
import io
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "src" / "nemotron_h_vl"
FIRST_TEXT_TOKEN, VOCABULARY_SIZE = 10, 266
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# What a rented machine with torch, transformers and pytest may lack.
OFTEN_ABSENT = (
    "av",
    "bitsandbytes",
    "datasets",
    "fastapi",
    "jsonschema",
    "mistral_common",
    "openai",
    "peft",
    "pillow_heif",
    "pydantic",
    "pylatexenc",
    "pypdfium2",
    "sklearn",
    "trl",
    "uvicorn",
)


def picture(seed, width, height):
    """Coloured 12-pixel blocks plus noise: the inputs of the recorded vectors."""
    rng = np.random.RandomState(seed)
    blocks = rng.randint(0, 224, (height // 12 + 1, width // 12 + 1, 3))
    big = blocks.repeat(12, 0).repeat(12, 1)[:height, :width]
    return Image.fromarray((big + rng.randint(0, 32, big.shape)).astype(np.uint8))


def text_ids(batch, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(FIRST_TEXT_TOKEN, VOCABULARY_SIZE, (batch, length), generator=generator)


def scattered_mask(batch, length, seed):
    """Each row has its own share of masked positions, anywhere, and at least one live one."""
    generator = torch.Generator().manual_seed(seed)
    mask = torch.rand(batch, length, generator=generator) < torch.rand(batch, 1, generator=generator)
    mask[torch.arange(batch), torch.randint(length, (batch,), generator=generator)] = True
    return mask.long()


def assert_close(got, want, tolerance=1e-4):
    torch.testing.assert_close(got.double().cpu(), want.double().cpu(), atol=tolerance, rtol=0)


def assert_relatively_close(got, want, tolerance=1e-4):
    assert_close(got, want, tolerance * want.abs().max().item())


def published_file(name, checkpoint="nano-vl"):
    """NVIDIA's files are not ours to distribute, so the tests that read them run only where they are at hand."""
    path = ROOT.parent / "shared" / "published" / checkpoint / name
    if not path.exists():
        pytest.skip(f"needs {name} of the published checkpoint")
    return path


def run_python(*args, cwd, check=True, **environment):
    """A fresh interpreter that cannot reach the Hub, and keeps its caches in `cwd`."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(cwd / "hf")} | environment
    search_path = [environment.get("PYTHONPATH"), str(ROOT / "tests")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def put_in_hub_cache(files, cwd, repo_id):
    """Lay out files as the download of a repo, for `run_python` in the same `cwd`."""
    repo, commit = cwd / "hf" / "hub" / f"models--{repo_id.replace('/', '--')}", "0123456789" * 4
    (repo / "refs").mkdir(parents=True)
    (repo / "refs" / "main").write_text(commit)
    (repo / "snapshots" / commit).mkdir(parents=True)
    for file in files:
        (repo / "snapshots" / commit / file.name).symlink_to(file)


def clip(seed, width, height, count):
    """Each frame blends a new picture into the last, more strongly towards the right: the recorded videos."""
    frames, ramp = [np.array(picture(seed, width, height))], np.linspace(0.1, 0.9, width)[None, :, None]
    for index in range(1, count):
        new = np.array(picture(seed + 1000 * index, width, height))
        frames.append((frames[-1] * (1 - ramp) + new * ramp).astype(np.uint8))
    return np.stack(frames)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(content, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def says(role, *parts, **more):
    """A message. A string among the parts is text."""
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content, **more}


def chat_rows(folder=None):
    """Training rows: only text, images over two turns, a video, and both. With a folder, the media are files in it."""

    def source(image, name):
        if folder is not None:
            image.save(path := folder / f"{name}.png")
        return image if folder is None else str(path)

    one, two = ({"type": "image", "image": source(picture(seed, 64 + 60 * seed, 60), seed)} for seed in range(2))
    frames = [source(Image.fromarray(frame), f"frame{index}") for index, frame in enumerate(clip(0, 64, 64, 4))]
    video = {"type": "video", "video": frames}
    talks = [
        [says("system", "Be brief."), says("user", "Say <SPECIAL_12> twice."), says("assistant", "No, <image>.")],
        [
            says("user", one, "What?"),
            says("assistant", "Blocks."),
            says("user", two, one, "Now?"),
            says("assistant", "Even more."),
        ],
        [says("user", video, "What moves?"), says("assistant", "Colours, slowly.")],
        [says("user", two, video, "The same?"), says("assistant", "Nö.")],
    ]
    return [{"messages": messages} for messages in talks]


def chat_inputs(processor, messages, **options):
    options = {"add_generation_prompt": True, "return_tensors": "pt"} | options
    return processor.apply_chat_template(messages, tokenize=True, return_dict=True, **options)


def count_calls(module, measure=len):
    """A list that gains `measure` of the first argument at each call of the module."""
    seen = []
    module.register_forward_pre_hook(lambda _, args: seen.append(measure(args[0])))
    return seen


class Operations(TorchDispatchMode):
    """Notes each of torch's operations, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args))
        return function(*args, **kwargs or {})


class PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made inside it have held at once."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given, made = (
            {x.untyped_storage() for x in tree_leaves(xs) if torch.is_tensor(x)} for xs in ((args, kwargs), result)
        )
        for storage in made - given:
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.now += size
        self.peak = max(self.peak, self.now)
