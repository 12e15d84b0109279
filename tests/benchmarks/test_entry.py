"""`python -m benchmarks`, and the tables that it writes into the docs."""

import re

import pytest
from support import ROOT, run_python

EVERY_HELP = """
import contextlib
from benchmarks.__main__ import SUMMARIES, main

for name in SUMMARIES:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
"""
WRITE_TABLE = """
import pathlib, sys
from benchmarks.common import report

report.PAGE = pathlib.Path("page.md")
report.write_to_docs(sys.argv[1], report.markdown_table(["", "Speed"], [["Decoding", "3"]]))
"""


def python(*arguments, cwd, check=True):
    return run_python(*arguments, cwd=cwd, check=check, PYTHONPATH=str(ROOT))


def names_on_disk():
    files = [*ROOT.glob("benchmarks/[a-z]*.py"), *ROOT.glob("benchmarks/[a-z]*/")]
    return {file.stem.replace("_", "-") for file in files} - {"common"}


def test_the_list_has_a_line_for_every_benchmark(tmp_path):
    listing = python("-m", "benchmarks", cwd=tmp_path).stdout
    assert set(re.findall(r"^  (\S+) +\S", listing, re.MULTILINE)) == names_on_disk()


def test_an_unknown_name_is_refused_with_the_list(tmp_path):
    done = python("-m", "benchmarks", "gpu", cwd=tmp_path, check=False)
    assert done.returncode == 2
    assert "no benchmark 'gpu'" in done.stderr
    assert "whole-model" in done.stderr


@pytest.mark.slow
def test_every_benchmark_imports_and_has_help(tmp_path):
    helps = python("-c", EVERY_HELP, cwd=tmp_path).stdout
    assert set(re.findall(r"usage: python -m benchmarks (\S+)", helps)) == names_on_disk()


def test_a_table_replaces_only_the_last_of_its_name(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("<!-- a -->\nold\n<!-- end of a -->\n<!-- b -->\nold\n<!-- end of b -->\nText.\n")
    python("-c", WRITE_TABLE, "b", cwd=tmp_path)
    table = "|  | Speed |\n|---|---|\n| Decoding | 3 |"
    assert page.read_text() == f"<!-- a -->\nold\n<!-- end of a -->\n<!-- b -->\n{table}\n<!-- end of b -->\nText.\n"
    assert "no place for the table 'c'" in python("-c", WRITE_TABLE, "c", cwd=tmp_path, check=False).stderr
