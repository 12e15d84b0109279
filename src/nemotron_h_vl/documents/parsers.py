"""Read pages with a model in this process, or on a server."""

import base64
import io
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from transformers import StoppingCriteria

from nemotron_h_vl.client.openai import Client, JsonObject
from nemotron_h_vl.client.retries import DEFAULT_RETRIES, ServerDownError
from nemotron_h_vl.decoding.draft_stats import DraftStats
from nemotron_h_vl.documents.document import Document, Page, describe_loss
from nemotron_h_vl.documents.loops import LoopStop, StreamWatch
from nemotron_h_vl.documents.page_batches import BatchReader
from nemotron_h_vl.documents.page_files import PageFile, PageSource, Pdf, RenderedPage, name_of, open_pages
from nemotron_h_vl.documents.page_queue import (
    PAGE_ERRORS,
    PageTask,
    Transcript,
    failed_page,
    parse_pages,
    without_second_pass,
)
from nemotron_h_vl.documents.progress import Listener, TokenCounter, reporting_layers
from nemotron_h_vl.media.limits import check_switch, file_limits, positive_integer, positive_number
from nemotron_h_vl.parse.processing_nemotron_parse import DEFAULT_PROMPT, NemotronParseProcessor

if TYPE_CHECKING:  # a client of a server has no use for the model's code
    from nemotron_h_vl.parse.modeling_nemotron_parse import RadioMBartPrefixForCausalLM

PAGES_ON_A_GPU = 32  # their keys and values then outweigh the weights six times, so more would gain little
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
    _batches: BatchReader[Any, Transcript] | None = None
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
        unfinished: dict[int, Page | None] = dict.fromkeys(numbers)  # with the first pass, if that is done
        try:
            for parsed in parse_pages(self, [PageTask(file, number) for number in numbers]):
                if parsed.is_final:
                    del unfinished[parsed.page.number]
                    yield parsed.page
                else:
                    unfinished[parsed.page.number] = parsed.page
        except ServerDownError as error:
            for number, first_pass in unfinished.items():
                yield without_second_pass(first_pass, str(error)) if first_pass else failed_page(number, error)

    def _transcribe(self, page: RenderedPage) -> Transcript:
        raise NotImplementedError

    def _prepare(self, page: RenderedPage) -> object:
        raise NotImplementedError


class PageInputs(NamedTuple):
    tensors: dict[str, Tensor]  # the processor's, for one page
    draft_ids: list[int]


class ModelParser(Parser):
    """Options that are left out follow the model's `generation_config` and `generate`, and limits the processor's.

    On a GPU, pages go in batches. One page at a time, which is a CPU's default, can be decoded speculatively instead.
    """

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
        use_pdf_text: bool | None = None,
        batch_size: int | None = None,
        on_progress: Listener | None = None,
    ) -> None:
        super().__init__(second_pass, stop_loops)
        if use_mtp and not model.config.num_extra_heads:
            raise ValueError("This checkpoint has no draft head. Leave out use_mtp, or --mtp.")
        self.on_progress = on_progress
        self._model = model
        self._processor = processor
        self._limits = processor.image_processor._limits
        self._stats = DraftStats()
        self._options: dict[str, Any] = {"break_loops": check_switch("break_loops", break_loops)}
        if use_mtp is not None:
            self._options["use_mtp"] = check_switch("use_mtp", use_mtp)
        if max_new_tokens is not None:
            self._options["max_new_tokens"] = positive_integer("max_new_tokens", max_new_tokens)
        self._use_pdf_text = None if use_pdf_text is None else check_switch("use_pdf_text", use_pdf_text)
        if use_pdf_text and not self._takes_drafts:
            raise ValueError("use_pdf_text needs newer code than this checkpoint's. Call register() before loading it.")
        self._tokenizer_lock = threading.Lock()  # a fast tokenizer changes its own settings as it is called

        size = self._choose_batch_size(batch_size)
        if size > 1 or model.device.type == "cuda":  # on a CPU, drawing ahead would only take the model's cores
            self._batches = BatchReader(self._transcribe_batch, size, PAGE_ERRORS)

    @property
    def acceptance_rate(self) -> float | None:
        """The share of the draft tokens that were kept, over all pages so far. None if there were none."""
        return self._stats.acceptance_rate if self._stats.drafted else None

    @property
    def tokens_per_step(self) -> float | None:
        """The mean over all pages that were decoded speculatively. None if there were none."""
        return self._stats.tokens_per_step if self._stats.steps else None

    @property
    def _use_mtp(self) -> bool | None:
        use_mtp: bool | None = self._options.get("use_mtp", self._model.generation_config.use_mtp)
        return use_mtp

    @property
    def _takes_drafts(self) -> bool:
        """With `trust_remote_code`, the model and the processor may be the first release's, which do not."""
        return hasattr(self._processor, "draft_ids") and hasattr(self._model, "release_cuda_graph")

    def _choose_batch_size(self, given: int | None) -> int:
        speculates = self._use_mtp or self._use_pdf_text
        if given is None:
            return PAGES_ON_A_GPU if self._model.device.type == "cuda" and not speculates else 1
        size = positive_integer("batch_size", given)
        if size > 1 and speculates:
            raise ValueError(
                f"use_mtp and use_pdf_text (--mtp and --pdf-text) take one page at a time, and not {size}. "
                "Leave out one or the other."
            )
        return size

    def _drafts_from_text(self) -> bool:
        if self._use_pdf_text is not None:
            return self._use_pdf_text
        if not self._takes_drafts:
            return False
        settings = self._model.generation_config
        if (settings.num_beams or 1) > 1 or (settings.num_return_sequences or 1) > 1 or settings.use_cache is False:
            return False
        return self._model.device.type == "cpu" if self._use_mtp is None else self._use_mtp

    def _transcribe(self, page: RenderedPage) -> Transcript:
        return self._transcribe_batch([self._prepare(page)])[0]

    def _prepare(self, page: RenderedPage) -> PageInputs:
        """All that needs no model, so that another thread can do it."""
        image = page.image
        pixels = image.width * image.height  # the page has passed the limit that counts
        image_processor = self._processor.image_processor
        tensors = dict(image_processor.preprocess([image], return_tensors="pt", max_image_pixels=pixels))
        with self._tokenizer_lock:
            tensors |= self._processor(text=DEFAULT_PROMPT, return_tensors="pt")
            draft_ids = self._processor.draft_ids(page.text) if self._drafts_from_text() else []
        return PageInputs(tensors, draft_ids)

    def _transcribe_batch(self, pages: Sequence[PageInputs]) -> list[Transcript]:
        model = self._model
        inputs: dict[str, Any] = {}
        for name in pages[0].tensors:
            inputs[name] = torch.cat([page.tensors[name].to(model.device) for page in pages])
        prompt_length = inputs["input_ids"].shape[1]
        criteria: list[StoppingCriteria] = []
        if self._stop_loops:
            criteria.append(LoopStop(self._decode, prompt_length, model.generation_config.pad_token_id))
        with ExitStack() as reporting:
            if self.on_progress is not None:
                criteria.append(TokenCounter(prompt_length, self.on_progress))
                reporting.enter_context(
                    reporting_layers(model.encoder.model_encoder.blocks, len(pages), self.on_progress)
                )
            output = model.generate(
                **inputs,
                **self._options,
                **self._draft_options(pages),
                stopping_criteria=criteria,
                forced_eos_token_id=None,  # the checkpoint's would hide that the page was cut off
            )
        self._count_drafts(getattr(output, "draft_stats", None))
        rows = getattr(output, "sequences", output)[:, prompt_length:].tolist()
        return [self._read_row(row) for row in rows[:: len(rows) // len(pages)]]  # each page's first sequence

    def _draft_options(self, pages: Sequence[PageInputs]) -> dict[str, Any]:
        """The whole result has the statistics. But it also holds the cache, which costs a GPU a wait a token."""
        from nemotron_h_vl.parse.generation import speculates_by_default

        if len(pages) > 1:
            return {"return_dict_in_generate": False}
        if pages[0].draft_ids:
            return {"return_dict_in_generate": True, "draft_ids": pages[0].draft_ids}
        uses_head = speculates_by_default(self._model.lm_head) if self._use_mtp is None else self._use_mtp
        return {"return_dict_in_generate": uses_head}

    def _count_drafts(self, stats: DraftStats | None) -> None:
        if stats is not None:
            steps = getattr(stats, "steps", stats.drafted)  # the first release's code checks one draft a step
            self._stats += DraftStats(stats.drafted, stats.accepted, steps)

    def _read_row(self, ids: list[int]) -> Transcript:
        """In a batch, a row that stops early is filled up with padding."""
        tokenizer = self._processor.tokenizer
        while ids and ids[-1] == tokenizer.pad_token_id:
            ids.pop()
        has_ended = ids[-1:] == [tokenizer.eos_token_id]
        if has_ended:
            ids.pop()
        return Transcript(self._decode(ids), cut_off=not has_ended)

    def _decode(self, ids: list[int]) -> str:
        with self._tokenizer_lock:
            text: str = self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return text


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
