"""Turn the JSON that `nemotron-h-vl parse FOLDER` wrote into the files that olmOCR-bench or ParseBench scores."""

import argparse
import json
from datetime import UTC, datetime
from pathlib import Path

from nemotron_h_vl.documents import Document, RenderOptions

NAME = "nemotron_parse"
# olmOCR-bench counts a running header or footer as a mistake. Both benchmarks read spans from HTML tables.
FOR_OLMOCR = RenderOptions(leave_out=["Page-header", "Page-footer"], html_tables=True)
FOR_PARSEBENCH = RenderOptions(html_tables=True)


def write_for_olmocr(document: Document, stem: Path) -> None:
    for page in document.pages:
        markdown = Document(pages=(page,)).to_markdown(FOR_OLMOCR)
        Path(f"{stem}_pg{page.number}_repeat1.md").write_text(markdown, encoding="utf-8")


def write_for_parsebench(document: Document, stem: Path) -> None:
    example_id = f"{stem.parent.name}/{stem.name}"
    pages = [
        {"page_index": page.number - 1, "markdown": Document(pages=(page,)).to_markdown(FOR_PARSEBENCH)}
        for page in document.pages
    ]
    now = datetime.now(UTC).isoformat()
    result = {
        "request": {"example_id": example_id, "source_file_path": document.source, "product_type": "parse"},
        "pipeline_name": NAME,
        "product_type": "parse",
        "raw_output": {},
        "output": {
            "task_type": "parse",
            "example_id": example_id,
            "pipeline_name": NAME,
            "pages": pages,
            "markdown": document.to_markdown(FOR_PARSEBENCH),
        },
        # The format requires times, and none were measured.
        "started_at": now,
        "completed_at": now,
        "latency_in_ms": 0,
    }
    Path(f"{stem}.result.json").write_text(json.dumps(result), encoding="utf-8")


WRITERS = {"olmocr": write_for_olmocr, "parsebench": write_for_parsebench}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=WRITERS)
    parser.add_argument("parsed", type=Path, help="the --output of parse")
    parser.add_argument("destination", type=Path)
    args = parser.parse_args()

    names = [path.relative_to(args.parsed) for path in sorted(args.parsed.rglob("*.json"))]
    names = [name for name in names if not name.parts[0].startswith(".")]
    if not names:
        parser.error(f"{args.parsed} holds no JSON. Run parse with --format json.")
    for name in names:
        stem = args.destination / name.with_suffix("").with_suffix("")  # of tables/a.pdf.json
        stem.parent.mkdir(parents=True, exist_ok=True)
        WRITERS[args.benchmark](Document.from_json((args.parsed / name).read_bytes()), stem)
    print(f"Wrote the files for {len(names)} documents to {args.destination}")


if __name__ == "__main__":
    main()
