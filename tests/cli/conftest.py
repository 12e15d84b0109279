from pathlib import Path

import pytest
from support.drawn_pages import grey_pdf, grey_server


@pytest.fixture
def vllm():
    with grey_server() as server:
        yield server


@pytest.fixture
def parse(vllm, tmp_path, monkeypatch, capsys):
    """Runs the command in `tmp_path`, where a.pdf has the greys 10, 20 and 30."""
    from support.parse_command import runner  # `-m gpu` reads this file on machines without the document packages

    monkeypatch.chdir(tmp_path)
    grey_pdf(Path("a.pdf"), 10, 20, 30)
    return runner(vllm, capsys)
