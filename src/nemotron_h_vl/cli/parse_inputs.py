"""The files that `parse` reads, and the name that each gives to its outputs."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from nemotron_h_vl.cli.output import report, report_error
from nemotron_h_vl.cli.parse_outputs import SUFFIXES
from nemotron_h_vl.media.files import is_data_url, is_url

PAGE_SUFFIXES = (
    ".pdf",
    ".tif",
    ".tiff",
    ".png",
    ".jpg",
    ".jpeg",
    ".jp2",
    ".webp",
    ".avif",
    ".heic",
    ".heif",
    ".bmp",
    ".gif",
)
OWN_FILE = re.compile(r"page-\d+(-\w+-\d+)?\.(png|csv)")  # in an output that is a folder


class Input(NamedTuple):
    source: str
    name: str  # of its outputs, from the output folder and without their suffixes


class Inputs(NamedTuple):
    files: list[Input]
    unreadable_folders: int
    is_batch: bool


def find_inputs(sources: Sequence[str]) -> Inputs:
    distinct = _without_repeats(sources)
    folders = [source for source in distinct if _is_folder(source)]
    names = _names_of_files(source for source in distinct if source not in folders)
    files = [Input(source, name) for source, name in names.items()]
    errors: list[OSError] = []
    for folder in map(Path, folders):
        branch = Path(folder.resolve().name if len(folders) > 1 else "")
        for path in _walk(folder, errors):
            files.append(Input(str(path), str(branch / path.relative_to(folder))))
    for error in errors:
        report_error(error)
    if not files:
        raise ValueError(f"There is no PDF or image in {', '.join(folders)}.")
    _refuse_same_names(files)
    return Inputs(files, len(errors), is_batch=bool(folders) or len(files) > 1)


def is_saved_document(source: str) -> bool:
    path = urlsplit(source).path if is_url(source) else source
    return path.lower().endswith(".json")


def _is_folder(source: str) -> bool:
    return os.path.isdir(source) and not is_data_url(source)  # noqa: PTH112  (Path raises for a URL's length)


def _walk(folder: Path, errors: list[OSError]) -> list[Path]:
    """Its PDFs and images, apart from hidden ones and from what this command wrote."""
    found = []
    skipped = []
    for parent, folder_names, file_names in os.walk(folder, onerror=errors.append):
        folder_names[:] = _visible(folder_names)
        skipped += [Path(parent, name) for name in folder_names if Path(parent, name).is_symlink()]
        for name in _visible(file_names):
            path = Path(parent, name)
            if _is_output(path):
                continue
            if path.suffix.lower() in PAGE_SUFFIXES:
                found.append(path)
            else:
                skipped.append(path)
    if skipped:
        more = f" and {len(skipped) - 1} more" if len(skipped) > 1 else ""
        report(f"Skipping {skipped[0]}{more}: only PDFs and images are read, and links to folders are not followed")
    return found


def _visible(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


def _is_output(path: Path) -> bool:
    if path.suffix in SUFFIXES.values():
        return Path(path.stem).suffix.lower() in PAGE_SUFFIXES
    return path.parent.suffix in SUFFIXES.values() and bool(OWN_FILE.fullmatch(path.name))


def _refuse_same_names(files: list[Input]) -> None:
    sources: dict[str, str] = {}
    for source, name in files:
        if name in sources:
            raise ValueError(
                f"{sources[name]}, {source} would get the same names. Give each a run with its own --output."
            )
        sources[name] = source


def _names_of_files(sources: Iterable[str]) -> dict[str, str]:
    """A file's stem. Where inputs share it, their whole names, and then as many of their folders as tell them apart."""
    choices = {source: _names_by_length(source) for source in sources}
    while True:
        names = {source: remaining[0] for source, remaining in choices.items()}
        clashing = _clashing_sources(names)
        if not clashing:
            return names
        with_longer_names = [source for source in clashing if len(choices[source]) > 1]
        if not with_longer_names:
            raise ValueError(f"{', '.join(clashing)} would get the same names. Give each a run with its own --output.")
        for source in with_longer_names:
            del choices[source][0]


def _without_repeats(sources: Iterable[str]) -> list[str]:
    """A file that is named several times keeps its first spelling, at the place of its last mention."""
    spellings: dict[str | Path, str] = {}
    for source in sources:
        identity = source if is_url(source) else Path(source).resolve()
        first_spelling = spellings.pop(identity, source)
        spellings[identity] = first_spelling
    return list(spellings.values())


def _names_by_length(source: str) -> list[str]:
    if is_url(source, ("data:",)):
        return ["document"]
    if is_url(source):
        url = urlsplit(source)
        path = Path(f"/{url.hostname}/{unquote(url.path)}")
    else:
        path = Path(source).absolute()
    longer_names = ["-".join(path.parts[-count:]) for count in range(1, len(path.parts))]
    return [path.stem, *longer_names]


def _clashing_sources(names: dict[str, str]) -> list[str]:
    counts = Counter(name.casefold() for name in names.values())  # some file systems ignore case
    return [source for source, name in names.items() if counts[name.casefold()] > 1]
