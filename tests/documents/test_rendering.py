"""What the model writes beside plain blocks, and the options of the written forms, as a browser would show them."""

import random
import re
from xml.etree import ElementTree

import pytest
from support.written_documents import VIEWER, Shown, block, csv_rows, read, tabular, views

from nemotron_h_vl.documents import Document, Page, RenderOptions

CHART = """<chart type="bar">
title: Sales by region
axis[x]: Year
axis[y]: Tonnes
bind: x=Year; y=North
table[p1]:
| Year | North |
|---|---|
| 2020 | 5 |
table[p2]:
| Year | South |
|---|---|
| 2020 | 7 |
</chart>"""


def bodies(document, options=None):
    """The HTML, and the Markdown as a viewer turns it into HTML."""
    return document.to_html(options).partition("<body>")[2], VIEWER.render(document.to_markdown(options))


def contents(html, tag):
    return [Shown(each).text for each in re.findall(rf"<(?:{tag})(?: [^>]*)?>(.*?)</(?:{tag})>", html, re.DOTALL)]


def pages(*outputs, numbers=(1, 2)):
    return Document(
        pages=tuple(Page.from_output(each, 1000, 2000, number=n) for each, n in zip(outputs, numbers, strict=False))
    )


@pytest.mark.parametrize("kind", ["Chart", "Picture"])
def test_a_chart_shows_every_panel_and_its_labels(kind):
    document = Document.from_json(read(block(CHART, kind)).to_json())
    (chart,) = document.pages[0].blocks
    assert [csv_rows(table) for table in chart.tables] == [
        [["Year", "North"], ["2020", "5"]],
        [["Year", "South"], ["2020", "7"]],
    ]
    for html in bodies(document):
        labels = ["Chart type: bar", "Sales by region", "X axis: Year", "Y axis: Tonnes", "Panel p1:", "Panel p2:"]
        assert contents(html, "p") == labels
        assert re.findall("Panel|<table>", html) == ["Panel", "<table>"] * 2


def test_a_charts_closing_tag_is_no_cell():
    document = read(block(CHART.replace("\n</chart>", "</chart>"), "Chart"))
    assert document.to_markdown() == read(block(CHART, "Chart")).to_markdown()


def test_a_block_may_hold_several_latex_tables():
    first = tabular("a & " + tabular("b", "c"))
    document = read(block(f"{first}\nBetween\n{tabular('d')}", "Table"))
    assert [csv_rows(table) for table in document.pages[0].blocks[0].tables] == [[["a", "b\nc"]], [["d"]]]
    for html in bodies(document):
        assert re.findall("Between|<table>", html) == ["<table>", "Between", "<table>"]


@pytest.mark.parametrize(
    ("cell", "text", "html"),
    [
        (r"Old\linebreak{}price", "Old\nprice", "Old<br>price"),
        (r"a\newline b", "a\nb", "a<br>b"),
        (r"\textless{}5 \textgreater{} \textless b\textgreater", "<5 > < b>", "&lt;5 &gt; &lt; b&gt;"),
        (r"m\textsuperscript{2} CO\textsubscript{2}", "m^2 CO_2", "m<sup>2</sup> CO<sub>2</sub>"),
        (r"\sout{10} 8", "10 8", "<del>10</del> 8"),
        (r"\sout{10\%}8", "10%8", "<del>10%</del>8"),
        (r"\textstrong{a} \underline{b \textbf{c}}", "a b c", "<strong>a</strong> <u>b <strong>c</strong></u>"),
        (r"\textasciitilde{}\textasciitilde{}a\textasciitilde{}\textasciitilde{}", "~~a~~", "~~a~~"),
        (r"a {\small b} {\textless{}}", "a b {<}", "a b {&lt;}"),
    ],
)
def test_commands_in_a_cell_give_their_meaning(cell, text, html):
    document = read(block(tabular("head", cell), "Table"))
    (found,) = document.pages[0].blocks
    assert (csv_rows(found.table)[1], found.problem) == ([text], None)
    for body in bodies(document):
        assert f"<td>{html}</td>" in body.replace("<s>", "<del>").replace("</s>", "</del>")


def test_an_unknown_command_is_flagged_and_its_table_is_kept():
    document = read(block(tabular(r"\odd{a b} & $\alpha$ & \textbf{\strange} \textbackslash{}n"), "Table"))
    (found,) = document.pages[0].blocks
    assert (csv_rows(found.table), found.problem) == ([[r"\odd{a b}", r"$\alpha$", r"\strange \n"]], "unknown_command")
    for view in views(document):
        assert r"not understood: \odd, \strange" in view.text
        assert "understood: \\odd, \\strange," not in view.text
        assert "table" in view.tags


def test_struck_and_underlined_text():
    for html in bodies(read(block("~~old~~ <u>new *one*</u> ~5 ~~~ <u>open"))):
        assert (contents(html, "s|del"), contents(html, "u")) == (["old"], ["new one"])
        assert Shown(html).text.strip() == "old new one ~5 ~~~ <u>open"


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        ("**TOTAL****31.000**", ["TOTAL", "31.000"]),
        ("**TOTAL:****$5****CASH**", ["TOTAL:", "$5", "CASH"]),
        ("**2****60.000**", ["2", "60.000"]),
        ("**Total**** **50,000**", ["Total", "50,000"]),
        ("**Total**** ****50,000**", ["Total", "50,000"]),
        ("**Sub****total**", ["Subtotal"]),
        ("**4111-****-1111**", ["4111-****-1111"]),
        ("**4111 **** **** 1111****31.000**", ["4111 **** **** 1111", "31.000"]),
        ("**138****5678**", ["138****5678"]),
        ("**j****@a**", ["j****@a"]),
    ],
)
def test_bold_runs_that_touch(text, runs):
    for html in bodies(read(block(f"{text} and 4111-****-1111 `**a****B**` **end**"))):
        assert contents(html, "strong") == [*runs, "end"]
        assert Shown(html).text.strip() == " ".join(runs) + " and 4111-****-1111 **a****B** end"


@pytest.mark.parametrize(
    ("formula", "markdown"),
    [
        ("E = mc<sup>2</sup>", "E = mc<sup>2</sup>"),
        ("=64.5%", r"\=64.5%"),
        ("net_income = sales - costs", "net_income = sales - costs"),
        ("x_1 + y", "$$x_1 + y$$"),
        (r"\alpha<sup>2</sup> = 5%", r"$$\alpha^{2} = 5\%$$"),
        (r"$5 \times 3 = $15 \text{for $n$}", r"$$\$5 \times 3 = \$15 \text{for $n$}$$"),
    ],
)
def test_a_formula_without_delimiters_is_math_only_if_it_is_latex(formula, markdown):
    document = read(block(formula, "Formula"))
    assert document.to_markdown() == markdown + "\n"
    assert ('class="math"' in document.to_html()) == markdown.startswith("$$")


@pytest.mark.parametrize(
    ("output", "paragraphs"),
    [
        (block("It goes<tbc>") + block("on<tbc>") + block("and on.") + block("New."), ["It goes on and on.", "New."]),
        (block("an exam-<tbc>") + block("Fig. 1", "Caption") + block("ple"), ["an example", "Fig. 1"]),
        (block("non-<tbc>") + block("European"), ["non-European"]),
        (block("in 1990-<tbc>") + block("1995, a 3-<tbc>") + block("year plan"), ["in 1990-1995, a 3-year plan"]),
        (block("**It goes<tbc>**") + block("on"), ["It goes on"]),
        (block("这是<tbc>") + block("一句话"), ["这是一句话"]),
        (block("a<tbc>") + block("Next", "Title") + block("b"), ["a", "b"]),
        (block("a<tbc>", "Footnote") + block("b"), ["a", "b"]),
        (block("last<tbc>"), ["last"]),
    ],
)
def test_a_continued_block_is_joined_to_its_rest(output, paragraphs):
    for html in bodies(Document.from_json(read(output).to_json())):
        assert contents(html, "p") == paragraphs


def test_a_sentence_is_joined_across_neighbouring_pages_that_are_not_marked():
    outputs = block("It goes<tbc>") + block("7", "Page-footer"), block("Head", "Page-header") + block("on.")
    for html in bodies(pages(*outputs)):
        assert contents(html, "p") == ["It goes on.", "7", "Head"]
    assert pages(*outputs, numbers=(1, 3)).to_markdown().split("\n\n") == ["It goes", "7", "Head", "on.\n"]
    marked = pages(*outputs).to_markdown(RenderOptions(mark_pages=True, leave_out=["page-header", "PAGE_FOOTER"]))
    assert marked.split("\n\n") == ["<!-- page 1 -->", "It goes", "<!-- page 2 -->", "on.\n"]


def depths(html):
    """Each word within a list, with the number of lists around it."""

    def walk(element, depth):
        depth += element.tag in ("ul", "ol")
        yield from ((word, depth) for word in re.findall(r"w\d+", element.text or ""))
        for child in element:
            yield from walk(child, depth)

    return list(walk(ElementTree.fromstring(f"<body>{html.partition('</body>')[0]}</body>"), 0))


@pytest.mark.parametrize("way", ["lines", "indented blocks", "boxes", "text"])
@pytest.mark.parametrize("seed", range(5))
def test_lists_come_back_as_they_were_nested(way, seed):
    rng = random.Random(seed)
    levels = [0]
    for _ in range(11):
        levels.append(rng.randint(0, min(levels[-1] + 1, 3)))
    marks = ["• ", "◦"] if way == "text" else ["• ", "- ", "1. ", "12) "]
    items = [f"{rng.choice(marks)}w{index}" for index in range(len(levels))]
    indented = ["  " * level + item for level, item in zip(levels, items, strict=True)]
    lefts = [round(0.1 + 0.03 * level + rng.uniform(0, 0.008), 4) for level in levels]
    outputs = {
        "lines": block("\n".join(indented), "List-item"),
        "text": block("\n".join(indented)),
        "indented blocks": "".join(block(line, "List-item") for line in indented),
        "boxes": "".join(
            block(item, "List-item", (lefts[index], index / 20, 0.9, 0.9)) for index, item in enumerate(items)
        ),
    }
    for html in bodies(read(outputs[way])):
        assert depths(html) == [(f"w{index}", level + 1) for index, level in enumerate(levels)]


def test_a_list_that_goes_on_in_the_next_column_is_not_nested():
    output = block("• w0", "List-item", (0.1, 0.8, 0.4, 0.9)) + block("• w1", "List-item", (0.5, 0.8, 0.9, 0.9))
    assert [depths(html) for html in bodies(read(output))] == [[("w0", 1), ("w1", 1)]] * 2


def test_paragraphs_around_bullets_stay_paragraphs():
    document = read(block("One\n\nTwo\n• a\n• b\n\nThree"))
    assert document.to_markdown() == "One\n\nTwo\n\n- a\n\n- b\n\nThree\n"


@pytest.mark.parametrize("text", ["•••• 1234", "- 5.000", "a • b"])
def test_text_without_a_bullet_is_no_list(text):
    assert [(view.text.strip(), "li" in view.tags) for view in views(read(block(text)))] == [(text, False)] * 2


def test_html_tables_keep_their_spans_within_markdown():
    output = block("Before") + block(tabular(r"\multicolumn{2}{c}{*a* <b>}", "c & d"), "Table") + block("*After*")
    html = VIEWER.render(read(output).to_markdown(RenderOptions(html_tables=True)))
    assert '<td colspan="2"><em>a</em> &lt;b&gt;</td>' in html
    assert html.endswith("</table>\n<p><em>After</em></p>\n")


@pytest.mark.parametrize("kind", ["Picture", "List-item"])
def test_a_picture_is_linked_by_its_place_among_all_the_blocks(kind):
    document = read(block("Head", "Page-header") + block("words", kind))
    options = RenderOptions(leave_out=["Page-header"], pictures={(1, 1): 'my (1) "r".pictures/é#.png'})
    for html in bodies(document, options):
        assert dict(Shown(html).attributes)["src"] == "my%20%281%29%20%22r%22.pictures/%C3%A9%23.png"
        assert Shown(html).text.split() == ["words"]


def test_a_picture_is_linked_in_a_folder_whose_name_is_not_utf_8():
    options = RenderOptions(pictures={(1, 0): "caf\udce9/a.png"})
    for html in bodies(read(block("", "Picture")), options):
        assert dict(Shown(html).attributes)["src"] == "caf%E9/a.png"


@pytest.mark.parametrize(
    ("options", "message"), [({"leave_out": ["header"]}, "no class 'header'"), ({"mark_pages": "no"}, "True or False")]
)
def test_a_wrong_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        RenderOptions(**options)
