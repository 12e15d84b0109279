"""Read pages with a model in this process, or on a server."""

import base64
import io
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from PIL import Image

from nemotron_h_vl.client.openai import Client, JsonObject
from nemotron_h_vl.client.retries import DEFAULT_RETRIES, ServerDownError
from nemotron_h_vl.documents.document import Document, Page, describe_loss
from nemotron_h_vl.documents.loops import LoopStop, StreamWatch
from nemotron_h_vl.documents.page_files import PageFile, PageSource, Pdf, RenderedPage, name_of, open_pages
from nemotron_h_vl.documents.page_queue import PageTask, Transcript, failed_page, parse_pages
from nemotron_h_vl.media.limits import check_switch, file_limits, positive_integer, positive_number
from nemotron_h_vl.parse.processing_nemotron_parse import DEFAULT_PROMPT, NemotronParseProcessor

if TYPE_CHECKING:  # a client of a server has no use for the model's code
    from nemotron_h_vl.parse.modeling_nemotron_parse import RadioMBartPrefixForCausalLM

SERVER_DECODING = {
    # As on the model card.
    "temperature": 0,
    "repetition_penalty": 1.1,
    # vLLM's own fields, without which boxes and classes are lost or spaced out.
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
}


class Parser:
    _concurrency = 1
    _limits: Mapping[str, float] = {}

    def __init__(self, second_pass: bool, stop_loops: bool) -> None:
        self._second_pass = check_switch("second_pass", second_pass)
        self._stop_loops = check_switch("stop_loops", stop_loops)

    def parse(
        self,
        source: PageSource,
        *,
        pages: Iterable[int] | None = None,
        dpi: float | None = None,
        password: str | None = None,
        **limits: float,
    ) -> Document:
        """A page that fails or is cut off is kept and marked, with a warning. A file that cannot be opened raises."""
        parsed = list(self.iter_pages(source, pages=pages, dpi=dpi, password=password, **limits))
        parsed.sort(key=lambda page: page.number)
        for page in parsed:
            loss = describe_loss(page)
            if loss:
                warnings.warn(loss, stacklevel=2)
        return Document(source=name_of(source), pages=tuple(parsed))

    def iter_pages(
        self,
        source: PageSource,
        *,
        pages: Iterable[int] | None = None,
        dpi: float | None = None,
        password: str | None = None,
        **limits: float,
    ) -> Iterator[Page]:
        """Each page as soon as it is done, which on a server may be out of order."""
        file = open_pages(source, file_limits({**self._limits, **limits}), dpi, password)
        if dpi is not None and not isinstance(file, Pdf):
            raise ValueError(f"dpi={dpi} is for PDFs, and an image is read at its own size. Leave it out.")
        return self._finished_pages(file, file.select(pages))

    def _finished_pages(self, file: PageFile, numbers: list[int]) -> Iterator[Page]:
        unfinished = set(numbers)
        try:
            for parsed in parse_pages(self, [PageTask(file, number) for number in numbers]):
                if parsed.is_final:
                    unfinished.remove(parsed.page.number)
                    yield parsed.page
        except ServerDownError as error:
            for number in sorted(unfinished):
                yield failed_page(number, error)

    def _transcribe(self, page: RenderedPage) -> Transcript:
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
        second_pass: bool = False,
        stop_loops: bool = True,
    ) -> None:
        super().__init__(second_pass, stop_loops)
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

    def _transcribe(self, page: RenderedPage) -> Transcript:
        image = page.image
        pixels = image.width * image.height  # the page has passed the limit that counts
        inputs = self._processor([image], DEFAULT_PROMPT, return_tensors="pt", max_image_pixels=pixels)
        inputs = inputs.to(self._model.device)
        prompt_length = inputs["input_ids"].shape[1]
        output = self._model.generate(
            **inputs,
            **self._options,
            stopping_criteria=[LoopStop(self._decode, prompt_length)] if self._stop_loops else [],
            forced_eos_token_id=None,  # the checkpoint's would hide that the page was cut off
            return_dict_in_generate=self._may_speculate(),
        )
        sequences = getattr(output, "sequences", output)
        stats = getattr(output, "draft_stats", None)
        if stats:
            self._draft_tokens += stats.drafted
            self._accepted_tokens += stats.accepted

        ids = sequences[0, prompt_length:].tolist()
        has_ended = ids[-1:] == [self._processor.tokenizer.eos_token_id]
        if has_ended:
            ids.pop()
        return Transcript(self._decode(ids), cut_off=not has_ended)

    def _decode(self, ids: list[int]) -> str:
        text: str = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text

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
        second_pass: bool = False,
        stop_loops: bool = True,
    ) -> None:
        super().__init__(second_pass, stop_loops)
        self._concurrency = positive_integer("concurrency", concurrency)
        self._options: JsonObject = dict(SERVER_DECODING)
        if max_new_tokens is not None:
            self._options["max_tokens"] = positive_integer("max_new_tokens", max_new_tokens)
        self._client = Client(url, served_model_name, positive_number("timeout", timeout), retries)

    def _transcribe(self, page: RenderedPage) -> Transcript:
        content = [
            {"type": "image_url", "image_url": {"url": _png_data_url(page.image)}},
            {"type": "text", "text": DEFAULT_PROMPT},
        ]
        request = {"messages": [{"role": "user", "content": content}], **self._options}
        text, finish_reason = self._client.write(request, StreamWatch() if self._stop_loops else None)
        if finish_reason not in ("stop", "length", None):
            raise ValueError(f"The server's answer is not a finished completion: it ended with {finish_reason!r}.")
        return Transcript(text, cut_off=finish_reason != "stop")


def _png_data_url(image: Image.Image) -> str:
    """Lossless, so the server sees what a local model would."""
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(png.getbuffer()).decode()
