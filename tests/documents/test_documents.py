"""From the model's text to blocks, tables and the written forms. Outputs are read back as a browser would read them."""

import json
import random
import re
from collections import Counter

import pytest
from support import ROOT
from support.written_documents import VIEWER, Shown, block, blocks, csv_rows, read, tabular, views

from nemotron_h_vl.documents import Document, Page

SAMPLE = ROOT / "tests" / "data" / "document_v1.json"
RECORDED = ROOT.parent / "shared" / "published" / "parse-3.5" / "recorded_outputs.jsonl"
KINDS = ["Text", "Title", "Section-header", "List-item", "Picture", "Formula", "Code", "Table", "Chart", "Footnote"]
HARMLESS = {"p", "br", "sup", "sub", "em", "strong", "code", "pre", "ul", "ol", "li", "blockquote", "hr", "div", "span"}
HARMLESS |= {
    "u",
    "s",
    "del",
    "section",
    "table",
    "thead",
    "tbody",
    "tr",
    "td",
    "th",
    *(f"h{level}" for level in range(1, 7)),
}


def test_the_recorded_outputs():
    if not RECORDED.exists():
        pytest.skip("needs the recorded outputs of the published checkpoint")
    tables, count = [], 0
    for line in RECORDED.read_text().splitlines():
        output = json.loads(line)["text"]
        for ours, source in zip(blocks(output), output.split("\n\n"), strict=True):
            x0, y0, rest = source.split(">", 2)
            body, x1, y1, kind = rest.rsplit("<", 3)
            box = [
                float(each.strip("<xy_>")) * size for each, size in zip((x0, y0, x1, y1), (1000, 2000) * 2, strict=True)
            ]
            assert (ours.kind, ours.text, ours.problem) == (kind[len("class_") : -1], body, None)
            assert ours.box == pytest.approx(box, abs=0.5)
            tables += [csv_rows(ours.table)] if ours.table else []
            count += 1
        words = re.findall(r"\w+", re.sub(r"<.*?>|\\\w+(\{\w*\})+", " ", output))
        for view in views(read(output)):
            assert "".join(re.findall(r"\w", view.text)) == "".join(words)
    # These two have no markup but \mbox{} and \$, so splitting them is enough. "-TICKET" would be a formula.
    sources = re.findall(
        r"\{c+\}\n(.*?)\\\\\n\\end", "".join(json.loads(line)["text"] for line in RECORDED.open()), re.S
    )
    rows = [source.replace(r"\mbox{}", "").replace(r"\$", "$").split("\\\\\n") for source in sources]
    assert tables == [
        [[cell.strip().replace("-T", "'-T") for cell in row.split("&")] for row in table] for table in rows
    ]
    assert (count, [len(table) for table in tables]) == (18, [5, 5])


def test_boxes_are_sorted_scaled_and_kept_on_the_page():
    (found,) = blocks("</s><s><predict_bbox>" + block("a", box=(1.5, 0.5, 0.25, 0.0)) + "</s><pad>")
    assert found.box == (250, 0, 1000, 1000)


@pytest.mark.parametrize(
    ("output", "texts"),
    [
        (block(r"a\unknown b\<|unk|\> \unknowns<tbc>"), [r"a b \unknowns"]),
        (block("a") + block("b") + block("a") + block("a", "Title") + block("a", box=(0, 0, 1, 1)), list("abaa")),
        ("<x_0.1><y_0.1><class_Text>\n\n" + block("a"), ["a"]),
        ("<x_0.1><y_0.1><class_Text>\n\n" + block("a", "Code"), ["<x_0.1><y_0.1><class_Text>", "a"]),
        (block("• a\n* b\n*c*\n-5", "List-item") + block("• a"), ["- a\n- b\n*c*\n-5", "• a"]),
        (
            block("co\xadop 1\xad2") + block("`co\xadop`") + block("a\xadb", "Code"),
            ["coop 1\xad2", "`co\xadop`", "a\xadb"],
        ),
        (block("□ no\n■ yes\n  • why", "List-item"), ["- □ no\n- ■ yes\n  - why"]),
        (block("\n  a\n    b\n", "Code"), ["  a\n    b"]),
    ],
)
def test_clean_up(output, texts):
    (page,) = read(output).pages
    assert ([each.text for each in page.blocks], page.output) == (texts, output)


@pytest.mark.parametrize(
    ("body", "kind", "markdown", "html"),
    [
        ("Report", "Title", "# Report", "<h1>Report</h1>"),
        ("### C #", "Section-header", r"### C \#", "<h3>C #</h3>"),
        ("**a** _b_\nc<br>d", "Text", "**a** _b_  \nc  \nd", "<p><strong>a</strong> <em>b</em><br>c<br>d</p>"),
        ("> 5 mg\n# 1\n1986. A", "Text", "\\> 5 mg  \n\\# 1  \n1986\\. A", "&gt; 5 mg<br># 1<br>1986. A"),
        ("2*3*4 a_b [1] R&D", "Text", r"2\*3\*4 a_b [1] R&D", "2*3*4 a_b [1] R&amp;D"),
        ("a<sup>*</sup> b<sup>*</sup>", "Text", r"a<sup>\*</sup> b<sup>\*</sup>", "a<sup>*</sup> b<sup>*</sup>"),
        ("a<sub>b", "Text", "a&lt;sub>b", "a&lt;sub&gt;b"),
        ("$5 or $6", "Text", r"\$5 or \$6", "<p>$5 or $6</p>"),
        (r"\(a_{1} * b_{2}<c\)", "Text", "$a_{1} * b_{2}< c$", r'<span class="math">\(a_{1} * b_{2}&lt;c\)</span>'),
        ("`a<b`", "Text", "`a<b`", "<code>a&lt;b</code>"),
        ("http://a.example www.b.example", "Text", r"http\://a.example www\.b.example", "http://a.example"),
        ("$$a \\\\\nb$$", "Formula", r"$$a \\ b$$", "\\[a \\\\\nb\\]"),
        (r"\frac{a}{b}", "Formula", r"$$\frac{a}{b}$$", r"\[\frac{a}{b}\]"),
        (r"$$a \text{ if $x$}\\ \{c\}$$", "Formula", r"$$a \text{ if $x$}\\ \{c\}$$", r"\[a \text{ if $x$}\\ \{c\}\]"),
        (r"a \text{ if $x_{1}$}\\ b", "Formula", r"$$a \text{ if $x_{1}$}\\ b$$", r"\[a \text{ if $x_{1}$}\\ b\]"),
        (r"\[E=mc^2\] (1)", "Formula", "$$E=mc^2$$ (1)", r'<span class="math">\[E=mc^2\]</span> (1)'),
        (r"\[1\] has \[b\,c\]", "Text", r"[1] has $$b\,c$$", r'[1] has <span class="math">\[b\,c\]</span>'),
        ("**A**bc 是**的**", "Text", "**A**bc 是**的**", "<strong>A</strong>bc 是<strong>的</strong>"),
        ("• a\n  • b", "List-item", "- a\n\n  - b", '">b</li>\n</ul></li>'),
        ("```py\nif a<b: *c*\n```", "Code", "```py\nif a<b: *c*\n```", "<pre><code>if a&lt;b: *c*</code></pre>"),
        ("• a\n7) b", "List-item", "- a\n\n7) b", '">7) b</li>\n</ul>'),
        ("", "Picture", "", '<div data-kind="Picture" data-box="100 400 300 800"></div>'),
    ],
)
def test_a_class_decides_the_form(body, kind, markdown, html):
    document = read(block(body, kind))
    assert document.to_markdown().rstrip("\n") == markdown
    assert html in document.to_html()


@pytest.mark.parametrize(
    ("source", "rows"),
    [
        (tabular(r"\hline a \& b & 10\% \$ \_ & \mbox{}", r"\cline{1-2} c"), [["a & b", "10% $ _", ""], ["c", "", ""]]),
        (tabular("10% & $5 & 6$", "[1] & x & y"), [["10%", "$5", "6$"], ["[1]", "x", "y"]]),
        (tabular(r"**a** & \textbf{b} & 10<sup>2</sup>"), [["a", "b", "10^2"]]),
        (tabular(r"10<sup>2</sup>3 & x<sup>a+b</sup> & H<sub>2</sub>O"), [["10^(2)3", "x^(a+b)", "H_2O"]]),
        (tabular(r"5\,000 & 1\;0\!0 & 5\,\%"), [["5 000", "1 00", "5 %"]]),
        (tabular(r"\textbf{Total:}5 & 2\textit{n} & \textbf{a }b"), [["Total:5", "2n", "a b"]]),
        (tabular(r"\multirow{2}*{a} & b \\[2pt] \cmidrule(lr){1-2} & c"), [["a", "b"], ["", "c"]]),
        (tabular(r"\thead{a \\ b} & c<br>d & " + tabular("e", "f", columns="@{}c@{}")), [["a\nb", "c\nd", "e\nf"]]),
        (
            tabular(r"$\frac{\alpha}{b}$ & {a b} & 1 \pm 2\textbackslash{}n"),
            [[r"$\frac{\alpha}{b}$", "a b", "1 ± 2\\n"]],
        ),
        (tabular(r"\multirow{2}{*}{a} & b & c", "d & e"), [["a", "b", "c"], ["", "d", "e"]]),
        (tabular(r"\multirow{9}{*}{a} & b", "c & d"), [["a", "b"], ["c", "d"]]),
        ("<chart>\ntitle: T\n| a | b\\|c |\n|---|---|\n| 1 | 2 | 3 |\n</chart>", [["a", "b|c", ""], ["1", "2", "3"]]),
    ],
)
def test_cells(source, rows):
    (found,) = blocks(block(source, "Table"))
    assert (csv_rows(found.table), found.problem) == (rows, None)
    assert Shown(VIEWER.render(found.table.to_markdown())).tags.count("tr") == len(rows)


@pytest.mark.parametrize(
    "text", ["2**3**4", "4111-****-****-1111", "***-**-1234", "(a+b)*(c+d)*(e+f)", "x**2 + y**2", "δ*λ*ω"]
)
def test_stars_that_are_no_emphasis_stay(text):
    assert [view.text.strip() for view in views(read(block(f"**a** {text}")))] == [f"a {text}"] * 2
    assert csv_rows(blocks(block(tabular(rf"\textbf{{{text}}}"), "Table"))[0].table) == [[text]]


@pytest.mark.parametrize("seed", range(30))
def test_spans_come_back_as_they_were_laid_out(seed):
    rng = random.Random(seed)
    height, width = rng.randint(1, 5), rng.randint(1, 5)
    taken, cells, lines = set(), [], [{} for _ in range(height)]
    for top, left in ((top, left) for top in range(height) for left in range(width)):
        if (top, left) not in taken:
            room = next(end for end in range(left, width + 1) if end == width or (top, end) in taken) - left
            down, across, text = rng.randint(1, height - top), rng.randint(1, room), f"r{top}c{left}"
            taken |= {(top + i, left + j) for i in range(down) for j in range(across)}
            cells.append((top, left, down, across, text))
            wrappers = [rf"\multirow{{{down}}}{{*}}", rf"\multicolumn{{{across}}}{{|c|}}"]
            for wrapper in rng.sample(wrappers, 2):
                text = f"{wrapper}{{{text}}}"
            lines[top][left] = text
            for below in range(top + 1, top + down):
                lines[below][left] = rng.choice(
                    [rf"\multicolumn{{{across}}}{{c}}{{}}", " & ".join([r"\mbox{}"] * across)]
                )
    rows = [" & ".join(text for _, text in sorted(line.items())) for line in lines]
    table = blocks(block(tabular(*rows), "Table"))[0].table
    assert [(cell.row, cell.column, cell.row_span, cell.column_span, cell.text) for cell in table.cells] == cells
    shown = Shown(table.to_html())
    spans = [
        (name, str(n)) for cell in cells for name, n in zip(("rowspan", "colspan"), cell[2:4], strict=True) if n > 1
    ]
    assert (shown.tags.count("tr"), shown.tags.count("td"), shown.attributes) == (height, len(cells), spans)


@pytest.mark.parametrize(
    "source",
    [
        "no table",
        tabular("a & {b"),
        tabular("a & b")[:-5],
        tabular("a") + r" b \end{tabular}" + tabular("c"),
        r"\begin{tabular} c & b \end{tabular}",
        tabular(r"\multicolumn{2}{Total}{5}"),
        tabular(r"\multicolumn{999999999}{c}{a}"),
        tabular("", r"\multirow{-2}{*}{a}"),
        tabular("{" * 2000 + "}" * 2000),
    ],
    ids=lambda source: source[:50],
)
def test_a_table_that_cannot_be_read_is_kept_and_flagged(source):
    document = read(block(source, "Table"))
    (found,) = document.pages[0].blocks
    assert (found.kind, found.text, found.table, found.problem) == ("Table", source, None, "unparsed")
    assert all(source in view.text and "could not be parsed" in view.text for view in views(document))


def test_no_formula_in_a_csv_cell_while_numbers_stay():
    numbers = ["-5", "-60.000", "+1,5", "-.5", "-1e-5", "-3%", "-$4.50", "-", "a=b", "-1 000,5", "-1,23,456.7"]
    formulas = ["=1+1", "+A1", "-1+A1", "@SUM(A1)", "-A1", "\uff1d1", "+49 30 1234", "-1,2,3"]
    disguised = ["**=1+1**", "`=1+1`", r"\=1+1", "<br>=1+1"]
    table = blocks(block(tabular(*numbers, *formulas, *disguised), "Table"))[0].table
    wanted = [*numbers, *("'" + text for text in formulas), *["'=1+1"] * 3, "'\n=1+1"]
    assert [row[0] for row in csv_rows(table)] == wanted


ACTIVE_CONTENT = [
    "<script>a</script>",
    "<img src=x onerror=a>",
    "[a](b)",
    "![a](b)",
    "<http://a.example>",
    "<1@a.example>",
]
ACTIVE_CONTENT += ["<sup onclick=a>", "<!-- a -->", "[a]: b", "[a]", "</pre>", "&lt;", '">']
MARKUP = [*"`*_$|\\&[](){}<>#-=~%: ", "\n", "\n\n", "    ", "```", "~~~", "$$", "**", r"\(", r"\)", "\\\\", "1. ", "- "]
MARKUP += [r"\[", r"\]", r"\,", r"\textbf{", "~~", "****", "<u>", "</u>", r"\sout{", "<tbc>", "• ", "\n  - "]
MARKUP += ["<br>", "<sup>", "</sup>", "\r", "|---|", r"\mbox{", r"\multirow{2}{*}", r"\multicolumn{2}{c}", r"\hline "]


@pytest.mark.parametrize("text", ACTIVE_CONTENT)
def test_what_a_page_says_stays_text(text):
    for kind in KINDS:
        output = block(tabular(text.replace("&", r"\&")) if kind == "Table" else text, kind)
        for view in views(read(output)):
            assert text.replace(" ", "") in view.text.replace(" ", "")
    failed = Document(source=text, pages=(Page(number=1, error=text),))
    assert all(f"Page 1 failed: {text}" in view.text for view in views(failed))
    assert text in Shown(failed.to_html().partition("<style>")[0].removeprefix("<!DOCTYPE html>")).text


def random_output(rng, noise=()):
    """Each word is a different one, so that any loss shows."""
    words = (f"w{index}w" for index in range(10_000))

    def text():
        return "".join(
            rng.choice(noise) if noise and rng.random() < 0.7 else f"{next(words)} " for _ in range(rng.randint(1, 9))
        )

    def body(kind):
        if kind == "Table":
            return tabular(
                rf"\multirow{{2}}{{*}}{{{text()}}} & \thead{{{text()}}}",
                f" & {text()}",
                rf"\multicolumn{{2}}{{c}}{{{text()}}}",
            )
        return f"<chart>\n{text()}\n| {text()} |\n|---|\n| {text()} |\n</chart>" if kind == "Chart" else text()

    return [block(body(kind), kind, [round(rng.random(), 4) for _ in range(4)]) for kind in rng.choices(KINDS, k=4)]


def check_nothing_is_lost_or_active(output, **options):
    document, words = read(output, **options), Counter(re.findall(r"w\d+w", output))
    html, markdown = views(document)
    for text in (html.text, markdown.text, " ".join(each.text for each in document.pages[0].blocks)):
        assert Counter(re.findall(r"w\d+w", text)).keys() >= words.keys(), output
    for view in (html, markdown):
        assert set(view.tags) <= HARMLESS, output
        assert all(re.fullmatch(r"data-\w+|class|id|start|rowspan|colspan", name) for name, _ in view.attributes), (
            output
        )
    for table in (each.table for each in document.pages[0].blocks if each.table):
        assert sum(cell.row_span * cell.column_span for cell in table.cells) == table.rows * table.columns, output
    assert Document.from_json(document.to_json()) == document
    return document


@pytest.mark.parametrize("seed", range(10))
def test_output_cut_anywhere_keeps_its_blocks_and_its_tail(seed):
    parts = random_output(rng := random.Random(seed))
    output, ends = "\n\n".join(parts), [len("\n\n".join(parts[: index + 1])) for index in range(len(parts))]
    whole = blocks(output)
    assert [each.problem for each in whole] == [None] * len(parts)
    for cut in (0, *ends, *rng.sample(range(len(output)), 15)):
        document = check_nothing_is_lost_or_active(output[:cut], cut_off=True)
        found, done = document.pages[0].blocks, sum(end <= cut for end in ends)
        tail = output[[0, *ends][done] : cut].strip()
        assert found[:done] == whole[:done]
        assert [(each.text, each.box, each.problem) for each in found[done:]] == [(tail, None, "cut_off")] * bool(tail)
        assert all("Page 1 was cut off" in view.text for view in views(document))


@pytest.mark.parametrize("seed", range(10))
def test_garbled_output_loses_no_text(seed):
    rng = random.Random(seed)
    for _ in range(20):
        pieces = re.findall(r"<.*?>|\\?\w+|.", "\n\n".join(random_output(rng)), re.DOTALL)
        for _ in range(rng.randint(1, 6)):
            start = rng.randrange(len(pieces))
            pieces[start : start + rng.randint(0, 3)] = rng.choices(pieces + MARKUP, k=rng.randint(0, 3))
        check_nothing_is_lost_or_active("".join(pieces))


@pytest.mark.parametrize("seed", range(10))
def test_no_mixture_of_markup_becomes_active(seed):
    rng = random.Random(seed)
    for _ in range(30):
        check_nothing_is_lost_or_active(
            "\n\n".join(random_output(rng, rng.sample(MARKUP, 6) + rng.sample(ACTIVE_CONTENT, 2)))
        )


def test_a_document_saved_by_the_first_release_opens():
    """The sample is never rewritten. A new version of the format gets a sample of its own."""
    first, cut, failed = (document := Document.from_json(SAMPLE.read_bytes())).pages
    assert (document.source, first.width, first.height, first.dpi) == ("report.pdf", 1000, 2000, 150)
    assert [(each.kind, each.box) for each in first.blocks] == [
        ("Title", (100, 100, 900, 200)),
        ("Table", (100, 400, 300, 800)),
    ]
    assert first.blocks[1].table.to_html() == (
        '<table>\n<tr><th colspan="2">Café</th></tr>\n<tr><td><strong>Loss</strong></td><td>-5</td></tr>\n</table>'
    )
    assert (cut.cut_off, cut.blocks[0].problem, failed.number, failed.error) == (True, "cut_off", 4, "It is damaged.")
    assert json.loads(document.to_json()) == json.loads(SAMPLE.read_bytes())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "version 2, and this release reads up to 1. Upgrade"),
        ({"format": "other"}, 'lacks "format"'),
        ({"pages": [{"number": 1}]}, "damaged"),
    ],
)
def test_other_json_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Document.from_json(json.dumps(json.loads(SAMPLE.read_bytes()) | change))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"number": 1', '"number": "1"', "number is '1'"),
        ('"text": "Loss"', '"text": null', "text is None"),
        ('"rows": 2', '"rows": 1', "outside its table"),
    ],
)
def test_json_with_a_wrong_value_is_refused(old, new, message):
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        Document.from_json(json.dumps(json.loads(SAMPLE.read_bytes())).replace(old, new))
