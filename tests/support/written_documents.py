"""Write the model's output by hand, and read the written forms back as a browser would."""

import csv
import io
from html.parser import HTMLParser

from markdown_it import MarkdownIt

from nemotron_h_vl.documents import Document, Page

VIEWER = MarkdownIt("commonmark", {"html": True}).enable(["table", "strikethrough"])  # it lets everything through


class Shown(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.attributes = "", [], []
        self.feed(html.partition("<body>")[2].rpartition("</body>")[0] if html.startswith("<!DOCTYPE") else html)
        self.close()

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data


def block(body, kind="Text", box=(0.1, 0.2, 0.3, 0.4)):
    return "<x_{}><y_{}>{}<x_{}><y_{}><class_{}>".format(*box[:2], body, *box[2:], kind)


def tabular(*rows, columns="ccc"):
    return f"\\begin{{tabular}}{{{columns}}}\n" + "".join(f"{row}\\\\\n" for row in rows) + "\\end{tabular}"


def read(output, **options):
    return Document(pages=(Page.from_output(output, 1000, 2000, **options),))


def blocks(output, **options):
    return read(output, **options).pages[0].blocks


def views(document):
    return Shown(document.to_html()), Shown(VIEWER.render(document.to_markdown()))


def csv_rows(table):
    return list(csv.reader(io.StringIO(table.to_csv())))
