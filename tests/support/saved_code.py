"""Checks of a saved folder, and what `routes` should report for it."""

import ast
import json

from support import checkpoints, clip, parse_checkpoints, picture
from transformers import AutoProcessor

PROMPT = "<s><SPECIAL_10>System\n\n<SPECIAL_11>User\n<image>\nDescribe.\n<SPECIAL_11>Assistant\n<think></think>"


def nano_results(published, package="transformers_modules"):
    """From a model that was never saved or loaded."""
    model = checkpoints.make_model()
    processor = AutoProcessor.from_pretrained(published)
    inputs = processor(picture(0, 150, 70), PROMPT, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=5)[0].tolist()
    inputs = processor(text="<video>?", videos=clip(0, 40, 30, 4), fps=1, return_tensors="pt")
    video = model.generate(**inputs, video_pruning_rate=0.75, max_new_tokens=5)[0].tolist()
    return {"tokens": [tokens] * 3, "answer": processor.decode(tokens[-5:]), "video": video, "packages": [package]}


def parse_results(package="transformers_modules"):
    processor = parse_checkpoints.make_processor()
    inputs = processor(picture(0, 150, 70), processor.default_prompt, return_tensors="pt")
    tokens = parse_checkpoints.make_model().generate(**inputs, max_new_tokens=5)[0].tolist()
    return {"tokens": [tokens] * 2, "packages": [package]}


def code_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.py")}


def auto_map_of(folder):
    """Of all its JSON files together."""
    named = {}
    for path in sorted(folder.glob("*config.json")):
        settings = json.loads(path.read_text())
        named |= settings.get("image_processor", {}).get("auto_map", {})
        named |= settings.get("auto_map", {})
    return named


def assert_self_contained(folder, *auto_classes):
    """These Auto classes find their classes in the folder, and every import of ours is of a file that is there."""
    trees = {name.removesuffix(".py"): ast.parse(content) for name, content in code_in(folder).items()}
    for auto_class in auto_classes:
        module, name = auto_map_of(folder)[auto_class].split(".")
        assert name in [node.name for node in trees[module].body if isinstance(node, ast.ClassDef)]
    assert "checkout" not in trees
    for module, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                assert node.module in trees, f"{module} imports {node.module}"
            elif isinstance(node, ast.Import | ast.ImportFrom):
                assert not ast.unparse(node).split()[1].startswith("nemotron_h_vl"), f"{module} imports the package"
