"""Lets this checkout load as a model repo, with nothing of ours installed.

transformers copies only the root's files into its cache of modules, and runs them there. So this file finds the `src/`
of the repo that is being loaded, and puts a flat copy of it in that cache too. An installed package is never used,
since it may be of another version.
"""

import hashlib
import importlib
import inspect
import runpy
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers.dynamic_module_utils import (
    check_imports,
    create_dynamic_module,
    get_class_from_dynamic_module,
    get_relative_import_files,
)
from transformers.utils.hub import HF_MODULES_CACHE, TRANSFORMERS_DYNAMIC_MODULE_NAME

PACKAGE = "src/nemotron_h_vl"
# One copy holds them all, so that a config and a model of one checkout share their classes.
ENTRY_POINTS = (
    "nano.configuration_nemotron_h_vl",
    "nano.modeling_nemotron_h_vl",
    "nano.processing_nemotron_h_vl",
    "nano.image_processing",
    "omni.configuration_nemotron_omni",
    "omni.modeling_nemotron_omni",
    "omni.processing_nemotron_omni",
    "omni.image_processing_nemotron_omni",
    "parse.configuration_nemotron_parse",
    "parse.modeling_nemotron_parse",
    "parse.processing_nemotron_parse",
    "parse.image_processing_nemotron_parse",
    "media.video_io",
)
WHOLE_REPO = (
    "The root's modules need the src/ folder beside them. Copy or download the whole repository, or run "
    "`nemotron-h-vl export` for a folder that holds its code as flat files."
)


def class_finder(entry_point: str, *classes: str) -> Callable[[str], object]:
    """A `__getattr__` for the root module `entry_point`, which gives these classes of its namesake in `src/`."""
    module = entry_point.rpartition(".")[2]

    def find_class(name: str) -> object:
        if name not in classes:  # many libraries probe every module in the process
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        loader = _arguments_of_loader()
        if loader is None:
            raise AttributeError(f"{name} is found only while transformers loads this repo. Use an Auto class.")
        return getattr(import_flat_copy(_find_repo(loader), module), name)

    return find_class


def import_flat_copy(repo: Path, module: str) -> ModuleType:
    """Each version of the code has its own copy. So has each repo: an Auto class keeps one model per config class."""
    files = _flatten(repo)
    identity = repr([repo.resolve().name, sorted(files.items())])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    package = Path(TRANSFORMERS_DYNAMIC_MODULE_NAME, f"nemotron_h_vl_{digest}")
    create_dynamic_module(package)
    folder = Path(HF_MODULES_CACHE, package)
    for name, content in files.items():
        _write_once(folder / name, content)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(".".join([*package.parts, module]))
    except ModuleNotFoundError:
        entry = folder / f"{module}.py"
        for path in (entry, *get_relative_import_files(entry)):
            check_imports(str(path))  # says what to install
        raise


def _arguments_of_loader() -> Mapping[str, Any] | None:
    """transformers tells remote code nothing of where it came from, so this looks at the call that is loading it.

    The cached copy's path holds no folder, `cache_dir` or token. Nor would the argument of `from_pretrained` do: with
    `owner/repo--module.Class` in `auto_map`, that names the weights' repo and not the code's.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is get_class_from_dynamic_module.__code__:
            return frame.f_locals
        frame = frame.f_back
    return None


def _find_repo(loader: Mapping[str, Any]) -> Path:
    repo = str(loader["repo_id"])
    if Path(repo).is_dir():
        return Path(repo)
    commit = Path(__file__).parent.name  # of this very file; a branch may have moved since
    source = {"revision": commit, "allow_patterns": f"{PACKAGE}/*.py", "cache_dir": loader["cache_dir"]}
    if not loader["force_download"]:
        with suppress(OSError):  # a complete copy in the cache needs no request and no progress bar
            cached = Path(snapshot_download(repo, local_files_only=True, **source))
            _flatten(cached)
            return cached
    options = {name: loader[name] for name in ("force_download", "local_files_only", "token")}
    try:
        return Path(snapshot_download(repo, **source, **options))
    except LocalEntryNotFoundError as error:
        raise OSError(f"The cache lacks {PACKAGE} of {repo}, and it cannot be downloaded. {WHOLE_REPO}") from error


def _flatten(repo: Path) -> dict[str, bytes]:
    package = repo / PACKAGE
    try:
        flatten = runpy.run_path(str(package / "hf" / "flat_modules.py"))["flatten"]
        files: dict[str, bytes] = flatten(package, ENTRY_POINTS)
    except FileNotFoundError as error:
        raise OSError(f"{error.filename} is missing. {WHOLE_REPO}") from error
    return files


def _write_once(path: Path, content: bytes) -> None:
    """By renaming, so that another process never reads half a file."""
    if path.exists():
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(content)
        draft.replace(path)
