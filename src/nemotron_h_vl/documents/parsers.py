"""Read pages with a model in this process, or on a server."""

import base64
import io
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image

from nemotron_h_vl.client.openai import Client, JsonObject
from nemotron_h_vl.client.retries import DEFAULT_RETRIES
from nemotron_h_vl.documents.document import Document, Page, describe_loss
from nemotron_h_vl.documents.page_files import PageFile, PageSource, name_of, open_pages
from nemotron_h_vl.media.limits import check_switch, file_limits, positive_integer, positive_number
from nemotron_h_vl.parse.processing_nemotron_parse import DEFAULT_PROMPT, NemotronParseProcessor

if TYPE_CHECKING:  # a client of a server has no use for the model's code
    from nemotron_h_vl.parse.modeling_nemotron_parse import RadioMBartPrefixForCausalLM

# What one page can cause. A GPU that runs out of memory raises a RuntimeError.
PAGE_ERRORS = (MemoryError, OSError, RuntimeError, ValueError)
SERVER_DECODING = {
    # As on the model card.
    "temperature": 0,
    "repetition_penalty": 1.1,
    # vLLM's own fields, without which boxes and classes are lost or spaced out.
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
}


class Transcript(NamedTuple):
    text: str
    cut_off: bool


class ParsedPage(NamedTuple):
    file: PageFile
    page: Page


class Parser:
    _concurrency = 1
    _limits: Mapping[str, float] = {}

    def parse(
        self, source: PageSource, *, pages: Iterable[int] | None = None, dpi: float | None = None, **limits: float
    ) -> Document:
        """A page that fails or is cut off is kept and marked, with a warning. A file that cannot be opened raises."""
        parsed = list(self.iter_pages(source, pages=pages, dpi=dpi, **limits))
        parsed.sort(key=lambda page: page.number)
        for page in parsed:
            loss = describe_loss(page)
            if loss:
                warnings.warn(loss, stacklevel=2)
        return Document(source=name_of(source), pages=tuple(parsed))

    def iter_pages(
        self, source: PageSource, *, pages: Iterable[int] | None = None, dpi: float | None = None, **limits: float
    ) -> Iterator[Page]:
        """Each page as soon as it is done, which on a server may be out of order."""
        file = open_pages(source, file_limits({**self._limits, **limits}), dpi)
        if dpi is not None and file.dpi is None:
            raise ValueError(f"dpi={dpi} is for PDFs, and an image is read at its own size. Leave it out.")
        wanted = [(file, number) for number in file.select(pages)]
        return (parsed.page for parsed in parse_pages(self, wanted))

    def _transcribe(self, image: Image.Image) -> Transcript:
        raise NotImplementedError


class ModelParser(Parser):
    """Options that are left out follow the model's `generation_config` and `generate`, and limits the processor's."""

    def __init__(
        self,
        model: "RadioMBartPrefixForCausalLM",
        processor: NemotronParseProcessor,
        *,
        max_new_tokens: int | None = None,
        use_mtp: bool | None = None,
        break_loops: bool = False,
    ) -> None:
        if use_mtp and not model.config.num_extra_heads:
            raise ValueError("This checkpoint has no draft head. Leave out use_mtp, or --mtp.")
        self._model = model
        self._processor = processor
        self._limits = processor.image_processor._limits
        self._draft_tokens = 0
        self._accepted_tokens = 0
        self._options: dict[str, Any] = {"break_loops": check_switch("break_loops", break_loops)}
        if use_mtp is not None:
            self._options["use_mtp"] = check_switch("use_mtp", use_mtp)
        if max_new_tokens is not None:
            self._options["max_new_tokens"] = positive_integer("max_new_tokens", max_new_tokens)

    @property
    def acceptance_rate(self) -> float | None:
        """The share of the MTP head's draft tokens that were kept, over all pages so far. None if there were none."""
        if not self._draft_tokens:
            return None
        return self._accepted_tokens / self._draft_tokens

    def _transcribe(self, image: Image.Image) -> Transcript:
        pixels = image.width * image.height  # the page has passed the limit that counts
        inputs = self._processor([image], DEFAULT_PROMPT, return_tensors="pt", max_image_pixels=pixels)
        inputs = inputs.to(self._model.device)
        # The checkpoint forces an end token at the limit, which would hide that the page was cut off.
        output = self._model.generate(
            **inputs, **self._options, forced_eos_token_id=None, return_dict_in_generate=self._may_speculate()
        )
        sequences = getattr(output, "sequences", output)
        stats = getattr(output, "draft_stats", None)
        if stats:
            self._draft_tokens += stats.drafted
            self._accepted_tokens += stats.accepted

        tokenizer = self._processor.tokenizer
        prompt_length = inputs["input_ids"].shape[1]
        ids = sequences[0, prompt_length:].tolist()
        has_ended = ids[-1:] == [tokenizer.eos_token_id]
        if has_ended:
            ids.pop()
        text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Transcript(text, cut_off=not has_ended)

    def _may_speculate(self) -> bool:
        """Only then is the whole result worth asking for. It holds the cache, which costs a GPU a wait a token."""
        from nemotron_h_vl.parse.generation import speculates_by_default

        use_mtp: bool | None = self._options.get("use_mtp", self._model.generation_config.use_mtp)
        return speculates_by_default(self._model.lm_head) if use_mtp is None else use_mtp


class ServerParser(Parser):
    """Sends `concurrency` pages at once to vLLM, with OPENAI_API_KEY if that is set. `timeout` is for one page."""

    def __init__(
        self,
        url: str,
        *,
        served_model_name: str | None = None,
        max_new_tokens: int | None = None,
        concurrency: int = 8,
        timeout: float = 600,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        self._concurrency = positive_integer("concurrency", concurrency)
        self._options: JsonObject = dict(SERVER_DECODING)
        if max_new_tokens is not None:
            self._options["max_tokens"] = positive_integer("max_new_tokens", max_new_tokens)
        self._client = Client(url, served_model_name, positive_number("timeout", timeout), retries)

    def _transcribe(self, image: Image.Image) -> Transcript:
        content = [
            {"type": "image_url", "image_url": {"url": _png_data_url(image)}},
            {"type": "text", "text": DEFAULT_PROMPT},
        ]
        completion = self._client.complete({"messages": [{"role": "user", "content": content}], **self._options})
        match completion:
            case {"choices": [{"message": {"content": str() | None as text}, "finish_reason": reason}]}:
                if reason in ("stop", "length"):
                    return Transcript(text or "", cut_off=reason == "length")
        raise ValueError(f"The server's answer is not a finished completion: {completion!s:.300}")


def _png_data_url(image: Image.Image) -> str:
    """Lossless, so the server sees what a local model would."""
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(png.getbuffer()).decode()


def parse_pages(parser: Parser, wanted: Iterable[tuple[PageFile, int]]) -> Iterator[ParsedPage]:
    """In the order of finishing. A page is decoded only when there is room for it, which bounds the memory."""
    if parser._concurrency > 1:
        yield from _parse_in_threads(parser, wanted)
        return
    for file, number in wanted:
        yield _parse_page(parser, file, number)


def failed_page(number: int, error: BaseException) -> Page:
    if isinstance(error, MemoryError) and not str(error):
        return Page(number=number, error="The memory ran out. Close other programs, or lower the dpi.")
    return Page(number=number, error=str(error) or type(error).__name__)


def _parse_in_threads(parser: Parser, wanted: Iterable[tuple[PageFile, int]]) -> Iterator[ParsedPage]:
    """Not with an executor: Python waits for its threads at exit, so Ctrl-C would hang until the server answers."""
    finished: SimpleQueue[ParsedPage | BaseException] = SimpleQueue()

    def work(file: PageFile, number: int) -> None:
        try:
            finished.put(_parse_page(parser, file, number))
        except BaseException as error:
            finished.put(error)

    def wait_for_one() -> ParsedPage:
        result = finished.get()
        if isinstance(result, BaseException):
            raise result
        return result

    running = 0
    for file, number in wanted:
        if running == parser._concurrency:
            yield wait_for_one()
            running -= 1
        threading.Thread(target=work, args=(file, number), daemon=True).start()
        running += 1
    for _ in range(running):
        yield wait_for_one()


def _parse_page(parser: Parser, file: PageFile, number: int) -> ParsedPage:
    try:
        image = file.read(number)
        text, cut_off = parser._transcribe(image)
    except PAGE_ERRORS as error:
        return ParsedPage(file, failed_page(number, error))
    page = Page.from_output(text, image.width, image.height, number=number, dpi=file.dpi, cut_off=cut_off)
    return ParsedPage(file, page)
