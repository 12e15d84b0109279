"""One input of `parse`, from its pages to its outputs."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from nemotron_h_vl.checkpoints.staging import SHORT_NAME, check_destination, staged
from nemotron_h_vl.cli.flag_values import PageRange
from nemotron_h_vl.cli.output import report, report_error, report_warning
from nemotron_h_vl.cli.parse_outputs import SUFFIXES, is_folder, write_output
from nemotron_h_vl.cli.progress import Progress
from nemotron_h_vl.documents import Document, Page
from nemotron_h_vl.documents.page_files import name_of, open_pages
from nemotron_h_vl.documents.parsers import failed_page
from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.limits import Limits


class Job:
    """`name` is that of the outputs, without their suffixes. Pages that are damaged or too large fail at once."""

    progress: Progress  # from `resume`

    def __init__(self, source: str, name: str, args: Namespace, limits: Limits) -> None:
        self.source = name_of(source)
        self.input = MediaFile(source, limits)
        self.file = open_pages(self.input, limits, args.dpi)
        wanted = _page_numbers(args.pages, len(self.file.sizes)) if args.pages else None
        self.numbers = self.file.select(wanted)

        forms = list(args.format or ["markdown"])
        if args.draw:
            forms.append("draw")
        self.outputs: dict[str, Path] = {form: args.output / (name + SUFFIXES[form]) for form in forms}
        self.progress_folder: Path = args.output / f".{name[:SHORT_NAME]}.progress"
        self.overwrite: bool = args.overwrite

        self.pages: dict[int, Page] = {}
        self.failed_pages = 0
        self.is_written = False
        for number in self.numbers:
            try:
                self.file.check(number)
            except ValueError as error:
                self.add(failed_page(number, error))

    def resume(self, settings: object, inputs: list[Path]) -> None:
        """Take up the pages of an earlier run, and make sure that the outputs can be written."""
        identity = [self.input.digest().hex(), self.file.dpi, settings]
        self.progress = Progress(self.progress_folder, identity)
        self._check_outputs(inputs)
        for number in self.remaining():
            page = self.progress.load(number)
            if page:
                self.add(page)

    def remaining(self) -> list[int]:
        return [number for number in self.numbers if number not in self.pages]

    def add(self, page: Page) -> None:
        self.pages[page.number] = page
        place = f"{self.source}, page {page.number}"
        if page.error is not None:
            self.failed_pages += 1
            report_error(f"{place}: {page.error}")
        if page.cut_off:
            report_warning(f"{place} was cut off at the length limit. What was read is kept.")
        unparsed = sum(block.problem == "unparsed" for block in page.blocks)
        if unparsed:
            report_warning(
                f"{place}: {unparsed} of {len(page.blocks)} blocks could not be parsed, and are kept as written."
            )

    def write_if_done(self) -> None:
        if len(self.pages) < len(self.numbers) or self.failed_pages == len(self.numbers):
            return
        pages = tuple(self.pages[number] for number in self.numbers)
        document = Document(source=self.source, pages=pages)
        try:
            for form, path in self.outputs.items():
                with staged(path, self._may_replace(path)) as new:
                    write_output(form, new, document, self.file)
                    self.progress.note_output(new, self.numbers)
                report(f"Wrote {path}")
            self.is_written = True
        except OSError as error:  # its pages are saved, and the other files go on
            report_error(f"{self.source}: {error}")
        self.pages.clear()  # a run of many files holds the text of only a few

    def _check_outputs(self, inputs: list[Path]) -> None:
        for form, path in self.outputs.items():
            if not path.exists():
                continue
            if path.is_dir() != is_folder(form):
                raise FileExistsError(f"{path} is in the way, and is not an output. Move it, or pass another --output.")
            check_destination(path, self._may_replace(path), *inputs)

    def _may_replace(self, path: Path) -> bool:
        return self.overwrite or self.progress.wrote(path, self.numbers)


def _page_numbers(ranges: list[PageRange], page_count: int) -> Iterator[int]:
    """Lazily, so that a huge range is refused at its first missing page."""
    for first, last in ranges:
        if last is None:
            last = max(first, page_count)  # a range that starts past the end is an error, and not empty
        yield from range(first, last + 1)
