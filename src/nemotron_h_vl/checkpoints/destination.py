"""Put a new checkpoint into a folder that may hold other things, such as a clone of a repo or a trainer's output."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from transformers.dynamic_module_utils import get_relative_import_files

from nemotron_h_vl.checkpoints.finding import SETTINGS
from nemotron_h_vl.checkpoints.staging import already_there, explaining_disk
from nemotron_h_vl.quantization.headers import read_json

logger = logging.getLogger(__name__)

# Inside the destination, which may be a disk of its own, and in plain sight, because a killed process leaves it.
SCRATCH = "unfinished-export"
WEIGHTS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model.bin", "pytorch_model-*-of-*.bin")
OTHER_OWN_FILES = (*SETTINGS, "pytorch_model.bin.index.json")
NAMING_CODE = ("config.json", "preprocessor_config.json", "processor_config.json", "tokenizer_config.json")
NEW_REPO = {".git", ".gitattributes", "README.md", "LICENSE"}


def check_folder(destination: Path, overwrite: bool, *inputs: Path) -> None:
    """Inputs may lie in its subfolders, which are left alone."""
    place = destination.resolve()
    if any(source.resolve() == place or source.resolve().is_relative_to(place / SCRATCH) for source in inputs):
        raise ValueError(f"Writing {destination} would replace the input. Choose another place.")
    if destination.is_file():
        raise FileExistsError(f"{destination} exists, and is not a checkpoint but a file. Choose another place.")
    entries = {path.name for path in destination.glob("*")} - {SCRATCH, "lost+found"}
    if not entries:
        return
    if not overwrite:
        raise already_there(destination)
    if "adapter_config.json" in entries:
        raise FileExistsError(
            f"{destination} holds an adapter, which transformers would load in place of a checkpoint beside it. "
            "Choose another place."
        )
    has_weights = any(any(destination.glob(pattern)) for pattern in WEIGHTS)
    was_being_replaced = (destination / SCRATCH / "old").exists()
    if not (("config.json" in entries and has_weights) or entries <= NEW_REPO or was_being_replaced):
        raise FileExistsError(f"{destination} is not a checkpoint, and overwrite=True replaces nothing else.")


@contextmanager
def staged_checkpoint(destination: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder. If the block succeeds, its files take the place of the destination's checkpoint."""
    is_new = not destination.exists()
    scratch = destination / SCRATCH
    try:
        with explaining_disk(destination), _owning(scratch):
            new = scratch / "new"
            if new.exists():
                logger.info("Removing what a killed export left in %s", scratch)
                shutil.rmtree(new)
            new.mkdir()
            yield new
            check_folder(destination, overwrite)  # something may have appeared there meanwhile
            _swap(new, destination, scratch / "old")
    finally:
        if is_new:
            with suppress(OSError):  # it is not empty, so all went well
                destination.rmdir()


@contextmanager
def _owning(scratch: Path) -> Iterator[None]:
    """The system releases the lock of a killed process, which tells its leftovers from the work of a running one."""
    scratch.mkdir(parents=True, exist_ok=True)
    lock = FileLock(scratch / "lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another export is writing {scratch.parent}. Wait, or choose another place.") from None
    try:
        yield
    finally:
        lock.release()  # first, as Windows cannot delete an open file
        shutil.rmtree(scratch, ignore_errors=True)


def _swap(new: Path, destination: Path, old: Path) -> None:
    """config.json leaves first and arrives last, so that a mixture of two checkpoints never loads."""
    arriving = {path.relative_to(new) for path in new.rglob("*") if path.is_file()}
    leaving = _own_files(destination) | {name for name in arriving if (destination / name).is_file()}
    config = Path("config.json")
    moves = [(destination / name, old / name) for name in sorted(leaving, key=lambda name: name != config)]
    moves += [(new / name, destination / name) for name in sorted(arriving, key=lambda name: name == config)]
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise


def _own_files(folder: Path) -> set[Path]:
    """The weights, settings and code of the checkpoint in this folder, relative to it."""
    files = _code_files(folder)
    for pattern in (*WEIGHTS, *OTHER_OWN_FILES):
        files.update(folder.glob(pattern))
    return {path.relative_to(folder) for path in files}


def _code_files(folder: Path) -> set[Path]:
    """The modules that an `auto_map` names, and those that they import. Any other script is the user's."""
    references: list[object] = []
    for name in NAMING_CODE:
        with suppress(OSError, AttributeError):  # the code of a damaged checkpoint stays, and nothing will name it
            references += read_json(folder / name).get("auto_map", {}).values()
    modules = {path.stem: path for path in folder.glob("*.py")}
    files = set()
    for reference in references:
        module = modules.get(str(reference).partition(".")[0])
        if module:
            files.add(module)
            with suppress(OSError):
                files.update(map(Path, get_relative_import_files(module)))
    return files & set(modules.values())
