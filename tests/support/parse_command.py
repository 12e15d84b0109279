"""Run `parse` against the stand-in server, and look at what it wrote."""

from pathlib import Path

from support.drawn_pages import answer

from nemotron_h_vl.cli.main import main
from nemotron_h_vl.documents import Document


def runner(vllm, capsys):
    """Gives the status and the pages sent. What went to stderr is in its `errors`."""

    def run(*words):
        vllm.seen.clear()
        status = main(["parse", f"--server={vllm.url}", "--retries=0", *words])
        run.errors = capsys.readouterr().err
        return status, sorted(vllm.seen)

    return run


def greys(*levels):
    return "\n".join(f"grey {level}\n" for level in levels)


def saved(name):
    return Document.from_json(Path(name).read_bytes())


def listing(folder="."):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


def failing(*levels):
    return lambda level: answer("Out of memory", status=500) if level in levels else None
