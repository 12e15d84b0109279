"""One input of `parse`, from its pages to its outputs."""

from argparse import Namespace
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from nemotron_h_vl.checkpoints.staging import already_there, is_taken, staged
from nemotron_h_vl.cli.flag_values import PageRange
from nemotron_h_vl.cli.output import USER_ERRORS, describe, report, report_error, report_warning
from nemotron_h_vl.cli.parse_flags import render_options, requested_forms
from nemotron_h_vl.cli.parse_inputs import Input
from nemotron_h_vl.cli.parse_outputs import FROM_PIXELS, Outputs, is_folder
from nemotron_h_vl.cli.parse_store import Receipt, Recipe, SavedPages, Store, digest, digest_of_output
from nemotron_h_vl.documents import Document, Page
from nemotron_h_vl.documents.document import describe_cut
from nemotron_h_vl.documents.page_files import PageFile, Pdf, name_of, open_pages
from nemotron_h_vl.documents.page_queue import NO_ANSWER, PageTask, failed_page, has_failed
from nemotron_h_vl.documents.second_pass import crop_boxes
from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.limits import Limits

BLOCK_PROBLEMS = {
    "unparsed": "could not be parsed, and are kept as written",
    "unknown_command": "have LaTeX that was not understood",
}


class Job:
    """Collects an input's pages, and writes those of its outputs that are missing or out of date."""

    file: PageFile | None
    numbers: list[int]
    recipe: Recipe  # from `plan`

    def __init__(self, given: Input, args: Namespace, limits: Limits, store: Store) -> None:
        self.name = name_of(given.source)  # for messages
        self.input = MediaFile(given.source, limits)
        self.outputs = Outputs(args.output / given.name, requested_forms(args), render_options(args))
        self.has_succeeded = False
        self.is_written = False
        self.has_pages_to_retry = False
        self._args = args
        self._store = store
        self._source = self.name  # as the outputs give it
        self._origin = store.origin_of(self.name)
        self._pages: dict[int, Page] = {}
        self._stale: list[str] = []  # the forms to write

    def plan(self, reader: object) -> None:
        """`reader` is whatever decides what the model reads. Raises if an output is in the way."""
        reader_digest = None if reader is None else digest(reader)
        self.recipe = Recipe(self._origin, self.numbers, self.input.digest().hex(), reader_digest, style="")
        self._stale = [form for form in self.outputs.paths if self._needs_writing(form)]
        self.has_succeeded = not self._stale
        if self._stale:
            self._take_up_saved_pages()

    def remaining(self) -> list[int]:
        return [number for number in self.numbers if number not in self._pages] if self._stale else []

    def add(self, page: Page) -> None:
        self._pages[page.number] = page
        place = f"{self.name}, page {page.number}"
        if page.error is not None:
            report_error(f"{place}: {page.error}")
        if page.cut_off:
            report_warning(f"{place} {describe_cut(page)}. What was read is kept.")
        for warning in page.warnings:
            report_warning(f"{place}: {warning}")
        for problem, description in BLOCK_PROBLEMS.items():
            count = sum(block.problem == problem for block in page.blocks)
            if count:
                report_warning(f"{place}: {count} of {len(page.blocks)} blocks {description}.")

    def write_if_done(self) -> None:
        if not self._stale or len(self._pages) < len(self.numbers):
            return
        document = Document(source=self._source, pages=tuple(self._pages[number] for number in self.numbers))
        forms = self._stale
        self._stale = []
        self._pages = {}  # a run of many files holds the text of only a few
        if all(page.error is not None for page in document.pages):
            return
        try:
            for form in forms:
                self._write(form, document)
        except USER_ERRORS as error:  # its pages are saved, and the other files go on
            report_error(f"{self.name}: {describe(error)}")
            return
        self.is_written = True
        self.has_succeeded = _is_complete(document)
        if self.recipe.reader and _is_unanswered(document):
            report_error(f"Nothing was read in {self.name}. With --overwrite, its pages are given to the model again.")

    def _take_up_saved_pages(self) -> None:
        raise NotImplementedError

    def _still_stands(self, number: int) -> bool:
        """Whether reading the page now would give what was saved."""
        return True

    def _write(self, form: str, document: Document) -> None:
        path = self.outputs.paths[form]
        is_unedited = self._store.receipt_for_content(path) is not None  # the user has had time since `plan`
        with staged(path, self._args.overwrite or is_unedited) as new:
            self.outputs.write(form, new, document, self.file)
            warned = [page.number for page in document.pages if page.warnings]
            receipt = Receipt(self._recipe_for(form), digest_of_output(new), _is_complete(document), warned)
            if self._args.overwrite or is_unedited or not is_taken(path):
                self._store.add_receipt(path, receipt)
        report(f"Wrote {path}")

    def _recipe_for(self, form: str) -> Recipe:
        return replace(self.recipe, style=digest([self.outputs.style(form), bool(self._args.second_pass)]))

    def _needs_writing(self, form: str) -> bool:
        path = self.outputs.paths[form]
        if not path.exists():
            return True
        if path.is_dir() != is_folder(form):
            raise FileExistsError(f"{path} is in the way, and is not an output. Move it, or pass another --output.")
        if self._args.overwrite:
            return True
        unedited = self._store.receipt_for_content(path)
        receipt = unedited or next(iter(self._store.receipts(path)), None)
        if receipt and self._is_up_to_date(receipt, form):
            if receipt.recipe.origin != self._origin:  # it has moved, and a later change to it is no other file
                self._store.add_receipt(path, replace(receipt, recipe=self._recipe_for(form)))
            return False
        if is_taken(path):
            if receipt is None:
                raise already_there(path)
            objection = self._objection_to_replacing(receipt.recipe) if unedited else "has been edited"
            if objection:
                raise FileExistsError(
                    f"{path} exists and {objection}, so {self.name} is left as it is. Pass another --output, or "
                    "--overwrite to replace it."
                )
        return True

    def _is_up_to_date(self, receipt: Receipt, form: str) -> bool:
        is_same = replace(receipt.recipe, origin=self._origin) == self._recipe_for(form)
        return is_same and receipt.is_complete and all(map(self._still_stands, receipt.pages_with_warnings))

    def _objection_to_replacing(self, old: Recipe) -> str | None:
        new = self.recipe
        if old.input != new.input:
            if old.origin != new.origin or not new.origin:
                return f"was made from another file, {old.origin}"
            if bool(old.reader) == bool(new.reader):  # the file has changed; otherwise one is the other's JSON
                return None
        if old.reader and new.reader and old.reader != new.reader:
            return "was read by another model, or with other settings"
        if not set(old.numbers) <= set(new.numbers):
            return "has pages that this run leaves out"
        return None


class ReadingJob(Job):
    """A PDF or an image. Pages that are damaged or too large fail at once."""

    file: PageFile

    def __init__(self, given: Input, args: Namespace, limits: Limits, store: Store, is_batch: bool) -> None:
        super().__init__(given, args, limits, store)
        self.file = open_pages(self.input, limits, args.dpi, args.password)
        self.numbers = _choose_pages(args.pages, self.file.select(None), self.name, is_batch)
        self._first_passes: dict[int, Page] = {}
        for number in self.numbers:
            try:
                self.file.check(number)
            except ValueError as error:
                self.add(failed_page(number, error))

    @property
    def saved(self) -> SavedPages:
        return self._store.pages(self.recipe)

    def has_readable_pages(self) -> bool:
        return len(self._pages) < len(self.numbers)

    def plan(self, reader: object) -> None:
        super().plan([reader, self._args.dpi if isinstance(self.file, Pdf) else None])

    def tasks(self) -> list[PageTask]:
        return [PageTask(self.file, number, self._first_passes.pop(number, None)) for number in self.remaining()]

    def add(self, page: Page) -> None:
        super().add(page)
        self.has_pages_to_retry |= has_failed(page)

    def _take_up_saved_pages(self) -> None:
        for number in self.remaining():
            page = self._load(number)
            if page and self._args.second_pass and crop_boxes(page):
                first_pass = page
                page = self.saved.load(number, second_pass=True)
                if not page:
                    self._first_passes[number] = first_pass
            if page:
                self.add(page)

    def _still_stands(self, number: int) -> bool:
        return self._load(number) is not None

    def _load(self, number: int) -> Page | None:
        page = self.saved.load(number)
        if page and self._is_worth_reading_again(page):
            self.saved.forget(number)
            return None
        return page

    def _is_worth_reading_again(self, page: Page) -> bool:
        """An empty answer may have been the fault of a server, and a missing font may have been installed."""
        if NO_ANSWER in page.warnings and self._args.overwrite:
            return True
        drawing_warnings = tuple(each for each in page.warnings if each != NO_ANSWER)
        return bool(drawing_warnings) and self.file.read(page.number).warnings != drawing_warnings


class RenderingJob(Job):
    """A document that was saved as JSON."""

    def __init__(self, given: Input, args: Namespace, limits: Limits, store: Store, is_batch: bool) -> None:
        super().__init__(given, args, limits, store)
        document = self._read()
        present = Counter(page.number for page in document.pages)
        for number, count in present.items():
            if count > 1:
                raise ValueError(f"{self.name} has page {number} more than once. Give each page its own number.")
        self.numbers = _choose_pages(args.pages, present, self.name, is_batch)
        self._source = document.source
        original = self._find_original()
        if original:
            self._origin = store.origin_of(str(original))
        self.file = None
        if self.outputs.paths.keys() & FROM_PIXELS:
            if not original:
                raise FileNotFoundError(
                    f"--draw and --pictures need {document.source or 'the file'}, which {self.name} was made from. "
                    "Put it beside the JSON."
                )
            self.file = open_pages(original, limits, password=args.password)

    def _read(self) -> Document:
        with self.input.reading("document"), self.input.open() as stream:
            return Document.from_json(stream.read())

    def _find_original(self) -> Path | None:
        """The recorded path starts from where the command ran, which by default is where the JSON is."""
        named = Path(self._source)
        folder = Path(self.name).parent
        candidates = [folder / named, named, folder / named.name]
        return next((path for path in candidates if path.is_file()), None)

    def _take_up_saved_pages(self) -> None:
        wanted = set(self.numbers)
        for page in self._read().pages:
            if page.number in wanted:
                self.add(page)


def _is_complete(document: Document) -> bool:
    """One page without an answer may be a stain. A whole file without one has failed."""
    has_blocks = any(page.blocks for page in document.pages)
    has_warnings = any(page.warnings for page in document.pages)
    return not any(map(has_failed, document.pages)) and (has_blocks or not has_warnings)


def _is_unanswered(document: Document) -> bool:
    has_blocks = any(page.blocks for page in document.pages)
    return not has_blocks and any(NO_ANSWER in page.warnings for page in document.pages)


def _choose_pages(ranges: list[PageRange] | None, present: Collection[int], name: str, is_batch: bool) -> list[int]:
    """The files of a batch differ in length, so each gives what it has. A single file must have every page."""
    numbers = sorted(set(present))
    if ranges is None:
        return numbers
    end = max(numbers, default=0)
    chosen = set()
    for first, last in ranges:
        stop = max(first, end) if last is None else last  # a range that starts past the end is not an empty one
        within = {number for number in numbers if first <= number <= stop}
        if not is_batch and len(within) <= stop - first and (last is not None or not within):
            missing = next(number for number in range(first, stop + 1) if number not in within)
            raise ValueError(f"There is no page {missing} in {name!r}, which ends with page {end}.")
        chosen |= within
    return sorted(chosen)
