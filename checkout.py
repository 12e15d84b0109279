"""Lets this checkout load as a model repo, with nothing installed.

transformers copies only the root's files into its cache of modules, and runs them there. So this file finds the `src/`
of the repo that is being loaded, and puts a flat copy in that cache too. An installed package is never used.
"""

import hashlib
import importlib
import inspect
import runpy
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from huggingface_hub import snapshot_download
from transformers.dynamic_module_utils import create_dynamic_module, get_class_from_dynamic_module
from transformers.utils import HF_MODULES_CACHE, TRANSFORMERS_DYNAMIC_MODULE_NAME

PACKAGE = "src/nemotron_h_vl"
ENTRY_POINTS = (
    "nano.configuration_nemotron_h_vl",
    "nano.modeling_nemotron_h_vl",
    "nano.processing_nemotron_h_vl",
    "nano.image_processing",
    "parse.configuration_nemotron_parse",
    "parse.modeling_nemotron_parse",
    "parse.processing_nemotron_parse",
    "parse.image_processing_nemotron_parse",
)


def find_class(entry_point: str, name: str) -> Any:
    """What the root module `entry_point` has under this name, from the module of the same name in `src/`."""
    repo = _repo_being_loaded()
    if repo is None:
        raise AttributeError(f"{name} is found only while transformers loads this repo. Import it from nemotron_h_vl.")
    module = _import_flat_copy(repo / PACKAGE, entry_point.rpartition(".")[2])
    return getattr(module, name)


def _repo_being_loaded() -> Path | None:
    """transformers tells remote code nothing about where it came from, so this reads the loader's arguments."""
    for caller in inspect.stack(0):
        if caller.frame.f_code is get_class_from_dynamic_module.__code__:
            given = caller.frame.f_locals
            repo = given["repo_id"]
            if Path(repo).is_dir():
                return Path(repo)
            options = {name: given[name] for name in ("cache_dir", "token", "local_files_only")}
            patterns = f"{PACKAGE}/*.py"
            return Path(snapshot_download(repo, revision=given["code_revision"], allow_patterns=patterns, **options))
    return None


def _import_flat_copy(package: Path, module: str) -> ModuleType:
    """The copy is named after its content, so each version of the code has its own."""
    flatten = runpy.run_path(str(package / "hf" / "flat_modules.py"))["flatten"]
    files = flatten(package, ENTRY_POINTS)
    digest = hashlib.sha256(repr(sorted(files.items())).encode()).hexdigest()[:16]
    relative = Path(TRANSFORMERS_DYNAMIC_MODULE_NAME, f"nemotron_h_vl_{digest}")
    create_dynamic_module(relative)
    for name, text in files.items():
        _write_once(HF_MODULES_CACHE / relative / name, text)
    importlib.invalidate_caches()
    return importlib.import_module(".".join([*relative.parts, module]))


def _write_once(path: Path, text: str) -> None:
    """By renaming, so that another process never reads half a file."""
    if path.exists():
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
