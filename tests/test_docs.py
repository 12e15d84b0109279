"""The docs' links resolve, and their examples print what the pages show.

A page's `python` and `console` blocks run in order, in one namespace and one empty working directory. The `text` block
right after a `python` block is its output. A block under a `<!-- needs ... -->` comment is only compiled.
"""

import re
import shlex
from pathlib import Path
from string import Template

import pytest
from markdown_it import MarkdownIt

from nemotron_h_vl.cli.main import main

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def read_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def find_links(page):
    """The targets of the links and pictures that point into the repository."""
    targets = []
    for token in read_tokens(page):
        for child in token.children or []:
            target = child.attrGet("href") or child.attrGet("src")
            if target and not target.startswith("https://"):
                targets.append(target)
    return targets


def find_anchors(page):
    """The anchors that GitHub gives the headings."""
    tokens = read_tokens(page)
    anchors = set()
    for index, token in enumerate(tokens):
        if token.type == "heading_open":
            words = re.sub(r"[^\w\- ]", "", tokens[index + 1].content)
            anchors.add(words.lower().replace(" ", "-"))
    return anchors


def link_resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not target.exists():
        return False
    return not anchor or anchor in find_anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_anchors_resolve(page):
    broken = [link for link in find_links(page) if not link_resolves(page, link)]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {link.partition("#")[0] for link in find_links(ROOT / "README.md")}
    unlisted = [name_of(page) for page in DOCS.rglob("*.md") if name_of(page) not in linked]
    assert unlisted == []


def has_examples(page):
    return any(token.info in ("python", "console") for token in read_tokens(page))


def check_python(code, shown, namespace, capsys):
    capsys.readouterr()
    exec(code, namespace)
    printed = capsys.readouterr().out
    if shown is not None:
        assert printed.strip().splitlines() == shown.strip().splitlines()


def check_console(transcript, capsys):
    """Each `$` line sets a variable or runs this package's command. The lines below it are what it prints."""
    variables = {}
    for entry in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        command, *shown = entry.splitlines()
        program, *arguments = shlex.split(Template(command).substitute(variables))
        if "=" in program:
            name, value = program.split("=")
            variables[name] = value
            continue
        assert program == "nemotron-h-vl"
        capsys.readouterr()
        status = main(arguments)
        printed = capsys.readouterr()
        assert status == 0, printed.err
        assert printed.out.strip().splitlines() == shown


def find_output(following_tokens):
    if following_tokens and following_tokens[0].info == "text":
        return following_tokens[0].content
    return None


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if has_examples(page)], ids=name_of)
def test_examples_print_what_the_page_shows(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("src").symlink_to(ROOT / "src")  # the commands name the demo picture from the root of a clone
    namespace = {"__name__": "example"}
    tokens = read_tokens(page)
    for index, token in enumerate(tokens):
        if token.info == "console":
            check_console(token.content, capsys)
        if token.info != "python":
            continue
        lines_above = "\n" * (token.map[0] + 1)  # so that a traceback gives the page's line numbers
        code = compile(lines_above + token.content, str(page), "exec")
        if tokens[index - 1].content.startswith("<!-- needs "):
            continue
        shown = find_output(tokens[index + 1 :])
        assert shown or "print(" not in token.content, "The page must show what its example prints."
        check_python(code, shown, namespace, capsys)
