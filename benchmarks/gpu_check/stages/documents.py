"""A PDF through `ModelParser`: drawing, batches, the vision encoder and decoding."""

import io

from benchmarks.common.inputs import DPI, pdf_of
from benchmarks.common.measure import peak_bytes, seconds_of
from benchmarks.common.models import parse_processor, random_parse
from benchmarks.gpu_check import targets
from benchmarks.gpu_check.job import Job
from benchmarks.gpu_check.workload import DTYPE, never_stop, picture, workload_of

BATCHES = 3


def measure(job: Job) -> None:
    """A batch lasts as long as its longest page, so every page is given the tokens of a dense one."""
    job.require("nemotron_h_vl.documents.parsers")
    from nemotron_h_vl.documents import Document, ModelParser

    work = workload_of(job)
    model = random_parse(work.device, DTYPE, **work.parse_sizes)
    never_stop(model)
    processor = parse_processor(model.config.vocab_size)
    pdf = pdf_of([picture().resize(work.page_size)] * BATCHES * work.batch_pages)
    # A random model repeats one token, which would be stopped as a loop.
    parser = ModelParser(
        model, processor, max_new_tokens=work.page_tokens, stop_loops=False, batch_size=work.batch_pages
    )

    def parse(count: int) -> None:
        pages = tuple(parser.iter_pages(io.BytesIO(pdf), pages=range(1, count + 1), dpi=DPI))
        Document(pages=pages).to_markdown()
        lengths = {len(page.output.split()) for page in pages}
        errors = {page.error for page in pages if page.error}
        job.check(f"Parse reads {count} pages in full", lengths == {work.page_tokens}, "; ".join(errors))

    parse(work.batch_pages)  # captures the graph
    count = BATCHES * work.batch_pages
    job.figure(targets.PARSE_PAGES, count / seconds_of(lambda: parse(count), work.device), "pages/s")
    job.figure(f"Peak memory, Parse and {work.batch_pages} pages", peak_bytes(work.device) / 1e9, "GB")
