"""Turn modules of this package into flat siblings, the only form that transformers loads from a checkpoint.

The root's `checkout.py` runs this file by its path, so it imports nothing of the package.
"""

import re
from collections.abc import Iterable
from pathlib import Path

PACKAGE = "nemotron_h_vl"
IMPORT = re.compile(rf"^( *)from {PACKAGE}\.([\w.]+) import", re.MULTILINE)
# `auto_map` and NVIDIA's examples know these files by name.
KEEPS_ITS_NAME = re.compile(r"(configuration|modeling|processing)_|image_(processing|viewing)|video_io")


def flat_name(module: str) -> str:
    """`layers.attention` -> `layers_attention`."""
    file_name = module.rpartition(".")[2]
    if KEEPS_ITS_NAME.match(file_name):
        return file_name
    return module.replace(".", "_")


def flatten(package: Path, modules: Iterable[str]) -> dict[str, str]:
    """These modules and all that they import: the name of each flat file, and its text."""
    files: dict[str, str] = {}
    pending = list(modules)
    while pending:
        module = pending.pop()
        file_name = f"{flat_name(module)}.py"
        if file_name in files:
            continue
        text = (package / f"{module.replace('.', '/')}.py").read_text(encoding="utf-8")
        files[file_name] = IMPORT.sub(_import_sibling, text)
        pending += [imported for _, imported in IMPORT.findall(text)]
    return files


def _import_sibling(statement: re.Match[str]) -> str:
    indent, module = statement.groups()
    return f"{indent}from .{flat_name(module)} import"
