"""Read pages with a model in this process, or on a server."""

import base64
import io
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from queue import SimpleQueue
from typing import Any

from PIL import Image

from nemotron_h_vl.documents.client import Client
from nemotron_h_vl.documents.document import Document, Page, describe_loss
from nemotron_h_vl.documents.page_files import PageFile, name_of, open_pages
from nemotron_h_vl.media.limits import check_switch, file_limits, positive_integer, positive_number
from nemotron_h_vl.parse.processing_nemotron_parse import DEFAULT_PROMPT

# What one page can cause. A GPU that runs out of memory raises a RuntimeError.
PAGE_ERRORS = (MemoryError, OSError, RuntimeError, ValueError)
# The model card's decoding. The last two are vLLM's own fields, without which boxes and classes are lost or spaced out.
DECODING = {"temperature": 0, "repetition_penalty": 1.1}
DECODING |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}


class Parser:
    _concurrency = 1
    _limits: Mapping[str, Any] = {}

    def parse(
        self, source: Any, *, pages: Iterable[int] | None = None, dpi: float | None = None, **limits: Any
    ) -> Document:
        """A page that fails or is cut off is kept and marked, with a warning. A file that cannot be opened raises."""
        parsed = sorted(self.iter_pages(source, pages=pages, dpi=dpi, **limits), key=lambda page: page.number)
        for loss in filter(None, map(describe_loss, parsed)):
            warnings.warn(loss, stacklevel=2)
        return Document(source=name_of(source), pages=tuple(parsed))

    def iter_pages(
        self, source: Any, *, pages: Iterable[int] | None = None, dpi: float | None = None, **limits: Any
    ) -> Iterator[Page]:
        """Each page as soon as it is done, which on a server may be out of order."""
        file = open_pages(source, file_limits({**self._limits, **limits}), dpi)
        if dpi is not None and file.dpi is None:
            raise ValueError(f"dpi={dpi} is for PDFs, and an image is read at its own size. Leave it out.")
        return (page for _, page in parse_pages(self, [(file, number) for number in file.select(pages)]))

    def _transcribe(self, image: Image.Image) -> tuple[str, bool]:
        """The model's text, and whether it was cut off."""
        raise NotImplementedError


class ModelParser(Parser):
    """Options that are left out follow the model's `generation_config` and `generate`, and limits the processor's."""

    def __init__(
        self,
        model: Any,
        processor: Any,
        *,
        max_new_tokens: int | None = None,
        use_mtp: bool | None = None,
        break_loops: bool = False,
    ) -> None:
        self._model, self._processor, self._drafted, self._accepted = model, processor, 0, 0
        self._limits = processor.image_processor._limits
        if use_mtp and not model.config.num_extra_heads:
            raise ValueError("This checkpoint has no draft head. Leave out use_mtp, or --mtp.")
        self._options: dict[str, Any] = {"break_loops": check_switch("break_loops", break_loops)}
        if use_mtp is not None:
            self._options["use_mtp"] = check_switch("use_mtp", use_mtp)
        if max_new_tokens is not None:
            self._options["max_new_tokens"] = positive_integer("max_new_tokens", max_new_tokens)

    @property
    def acceptance_rate(self) -> float | None:
        """The share of the MTP head's drafts that were kept, over all pages so far. None if there were none."""
        return self._accepted / self._drafted if self._drafted else None

    def _transcribe(self, image: Image.Image) -> tuple[str, bool]:
        pixels = image.width * image.height  # the page has passed the limit that counts
        inputs = self._processor([image], DEFAULT_PROMPT, return_tensors="pt", max_image_pixels=pixels)
        inputs = inputs.to(self._model.device)
        # The checkpoint forces an end token at the limit, which would hide that the page was cut off.
        output = self._model.generate(**inputs, **self._options, forced_eos_token_id=None, return_dict_in_generate=True)
        if stats := getattr(output, "draft_stats", None):
            self._drafted += stats.drafted
            self._accepted += stats.accepted
        tokenizer, ids = self._processor.tokenizer, output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        has_ended = ids[-1:] == [tokenizer.eos_token_id]
        return tokenizer.decode(ids[:-1] if has_ended else ids, clean_up_tokenization_spaces=False), not has_ended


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
    ) -> None:
        self._concurrency, self._options = positive_integer("concurrency", concurrency), dict(DECODING)
        if max_new_tokens is not None:
            self._options["max_tokens"] = positive_integer("max_new_tokens", max_new_tokens)
        self._client = Client(url, served_model_name, positive_number("timeout", timeout))

    def _transcribe(self, image: Image.Image) -> tuple[str, bool]:
        image.save(
            png := io.BytesIO(), "PNG", compress_level=1
        )  # lossless, so the server sees what a local model would
        url = "data:image/png;base64," + base64.b64encode(png.getbuffer()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": DEFAULT_PROMPT}]
        completion = self._client.complete({"messages": [{"role": "user", "content": content}], **self._options})
        match completion:
            case {
                "choices": [{"message": {"content": str() | None as text}, "finish_reason": "stop" | "length" as end}]
            }:
                return text or "", end == "length"
        raise ValueError(f"The server's answer is not a finished completion: {completion!s:.300}")


def parse_pages(parser: Parser, wanted: Iterable[tuple[PageFile, int]]) -> Iterator[tuple[PageFile, Page]]:
    """In the order of finishing. A page is decoded only when there is room for it, which bounds the memory."""
    if parser._concurrency == 1:
        yield from ((file, _parse_page(parser, file, number)) for file, number in wanted)
        return
    finished: SimpleQueue[tuple[PageFile, Page] | BaseException] = SimpleQueue()

    def work(file: PageFile, number: int) -> None:
        try:
            finished.put((file, _parse_page(parser, file, number)))
        except BaseException as error:
            finished.put(error)

    def take() -> tuple[PageFile, Page]:
        if isinstance(result := finished.get(), BaseException):
            raise result
        return result

    running = 0
    for task in wanted:
        if running == parser._concurrency:
            yield take()
            running -= 1
        # Not an executor: Python waits for its threads at exit, so Ctrl-C would hang until the server answers.
        threading.Thread(target=work, args=task, daemon=True).start()
        running += 1
    yield from (take() for _ in range(running))


def failed_page(number: int, error: BaseException) -> Page:
    return Page(number=number, error=str(error) or type(error).__name__)


def _parse_page(parser: Parser, file: PageFile, number: int) -> Page:
    try:
        image = file.read(number)
        output, cut_off = parser._transcribe(image)
    except PAGE_ERRORS as error:
        return failed_page(number, error)
    return Page.from_output(output, *image.size, number=number, dpi=file.dpi, cut_off=cut_off)
