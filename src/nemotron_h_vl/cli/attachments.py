"""Files named on the command line -> parts of a message, each decoded once and under the checkpoint's limits."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from nemotron_h_vl.chat.media_decoder import Decoded, MediaDecoder, MediaItem
from nemotron_h_vl.cli.arguments import OWN_FILES, Options
from nemotron_h_vl.cli.output import report
from nemotron_h_vl.cli.pages import PageChoice, Pages
from nemotron_h_vl.cli.preflight import STDIN
from nemotron_h_vl.media.files import MediaFile, UnreadableFileError, local_path
from nemotron_h_vl.media.images import identify
from nemotron_h_vl.media.limits import Limits
from nemotron_h_vl.media.video_decoder import UnknownFormatError
from nemotron_h_vl.media.video_io import FRAME_SUFFIXES
from nemotron_h_vl.multimodal.processing_multimodal import MultimodalProcessor
from nemotron_h_vl.multimodal.reading import MediaReader
from nemotron_h_vl.prompts.messages import Part
from nemotron_h_vl.sound.files import tracks_of

VIDEO_SUFFIXES = ".3gp .avi .flv .gif .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .webm .wmv"
MEDIA_SUFFIXES = (*FRAME_SUFFIXES, *VIDEO_SUFFIXES.split(), ".pdf")  # the files that `batch` takes from a folder
SOUND_SUFFIXES = (".aac", ".aif", ".aiff", ".amr", ".flac", ".m4a", ".mp3", ".oga", ".ogg", ".opus", ".wav", ".wma")


def check_paths(names: Iterable[str]) -> None:
    """A mistyped name is the commonest mistake, and needs no model to be seen."""
    for name in names:
        path = local_path(name, Limits())
        if path is not None and name != STDIN and not _is_folder(name):
            MediaFile(name, Limits())


def attach(names: Iterable[str], processor: MultimodalProcessor, options: Options, choice: PageChoice) -> list[Decoded]:
    """Each chosen page of a document is an image."""
    decoder = MediaDecoder(processor, options | OWN_FILES)
    attached: list[Decoded] = []
    for name in names:
        item = open_item(name, decoder.limits)
        pages = choice.open(item.source, decoder.limits)
        items = [item] if pages is None else _page_items(pages, decoder.reader)
        for item in items:
            earlier = [decoded.item._replace(source=decoded) for decoded in attached]  # they count towards the limits
            with explaining_format(item):
                attached = decoder.decode([*earlier, item])
        if _is_folder(name):
            report(f"{name} is read as the frames of one video. To ask about each file in it, use nemotron-h-vl batch.")
    return attached


def as_parts(attached: Iterable[Decoded]) -> list[Part]:
    return [{"type": decoded.item.kind, decoded.item.kind: decoded} for decoded in attached]


def open_item(name: str | MediaFile, limits: Limits) -> MediaItem:
    """The content tells the kinds apart, whatever the name ends in. A folder holds a video's frames."""
    if isinstance(name, str) and _is_folder(name):
        return MediaItem("video", name)
    file = MediaFile.of(sys.stdin.buffer if name == STDIN else name, limits)
    if _is_still(file):
        return MediaItem("image", file)
    return MediaItem("audio" if _is_sound(file) else "video", file)


@contextmanager
def explaining_format(item: MediaItem) -> Iterator[None]:
    """Whatever is no image or sound is taken for a video, and the user may have meant neither."""
    try:
        yield
    except UnreadableFileError as error:
        is_unknown = isinstance(error.__cause__, UnknownFormatError)
        if is_unknown and item.kind == "video" and isinstance(item.source, MediaFile):
            name = item.source.name
            raise ValueError(
                f"Cannot read {name}: it is neither an image nor a video nor a sound, or is cut off"
            ) from error
        raise


def _page_items(pages: Pages, reader: MediaReader) -> Iterator[MediaItem]:
    """A document that is too long is refused before any page is drawn."""
    tokens = 0
    for number in pages.numbers:
        try:
            pages.file.check(number)
        except ValueError as error:
            raise ValueError(f"{pages.name}, page {number}: {error}") from error
        width, height = pages.file.sizes[number - 1]
        tokens += reader.count_image_tokens(width, height)
    subject = f"The {len(pages.numbers):,} page(s) of {pages.name} have {tokens:,} tokens"
    other_way = "choose fewer with --pages, or ask about each with batch"
    reader.limits.enforce("max_prompt_tokens", tokens, subject, other_way)
    for number in pages.numbers:
        yield MediaItem("image", pages.read(number))


def _is_folder(name: str) -> bool:
    return os.path.isdir(name)  # noqa: PTH112 (pathlib raises on a long data URL)


def _is_sound(file: MediaFile) -> bool:
    """A damaged file that is named as a sound gets the complaint of the sound reader."""
    try:
        return tracks_of(file) == {"audio"}
    except UnreadableFileError:
        return file.path is not None and file.path.suffix.lower() in SOUND_SUFFIXES


def _is_still(file: MediaFile) -> bool:
    """A damaged file that is named as an image gets the complaint of the image reader."""
    with file.reading("image"), identify(file) as image:
        if image is None:
            return file.path is not None and file.path.suffix.lower() in FRAME_SUFFIXES
        is_animated_gif = image.format == "GIF" and getattr(image, "is_animated", False)
        return not is_animated_gif
