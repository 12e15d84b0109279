"""Turn modules of this package into flat siblings, the only form that transformers loads from a checkpoint.

The root's `checkout.py` runs this file by its path, so it imports nothing of the package.
"""

import re
from collections.abc import Iterable
from pathlib import Path

PACKAGE = "nemotron_h_vl"
IMPORT = re.compile(rf"^( *)from {PACKAGE}\.([\w.]+) import", re.MULTILINE)
# `auto_map` and NVIDIA's examples know these files by name.
KEEPS_ITS_NAME = re.compile(r"(configuration|modeling|processing|image_processing)(_\w+)?|image_viewing|video_io")


def flat_name(module: str) -> str:
    """`layers.attention` -> `layers_attention`."""
    last_part = module.rpartition(".")[2]
    if KEEPS_ITS_NAME.fullmatch(last_part):
        return last_part
    return module.replace(".", "_")


def flatten(package: Path, modules: Iterable[str]) -> dict[str, bytes]:
    """These modules and all that they import: the name of each flat file, and its content.

    The content has Unix line endings, whichever the source has, so every platform saves the same bytes.
    """
    files: dict[str, bytes] = {}
    origins: dict[str, str] = {}
    pending = list(modules)
    while pending:
        module = pending.pop()
        file_name = f"{flat_name(module)}.py"
        origin = origins.setdefault(file_name.lower(), module)  # some file systems ignore case
        if origin != module:
            raise ValueError(f"The modules {origin} and {module} would both be saved as {file_name}. Rename one.")
        if file_name in files:
            continue
        source = package.joinpath(*module.split(".")).with_suffix(".py")
        text = source.read_text(encoding="utf-8")
        files[file_name] = IMPORT.sub(_import_sibling, text).encode()
        pending += [imported for _, imported in IMPORT.findall(text)]
    return files


def _import_sibling(statement: re.Match[str]) -> str:
    indent, module = statement.groups()
    return f"{indent}from .{flat_name(module)} import"
