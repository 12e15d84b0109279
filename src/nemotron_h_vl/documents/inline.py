"""The model's inline Markdown, as HTML, as plain text, or as Markdown that is safe to render.

Whoever wrote the page chose its text, so little of it counts as markup: emphasis, code, math, and the tags sup, sub
and br. Links, images, entities and other tags stay text.
"""

import re
from html import escape

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

# Single dollars follow Pandoc's rule, which leaves "$5 or $6" alone. A backtick could pair with one outside.
# \[1\] is a citation with escaped brackets, so a display needs some sign of math.
MATH = re.compile(
    r"\\\([^`]+?\\\)|\$\$[^`$]+\$\$|\$(?!\s)(?:[^`$\\]|\\[^`])+(?<!\s)\$(?!\d)"
    r"|(?<!\\)\\\[(?=(?:(?!\\\])[^`])*?(?:[=^+]|\\[a-zA-Z,;]))[^`]+?\\\]"
)
LETTER = r"0-9A-Za-z\u00c0-\u052f"  # of scripts with spaces between words; in others, emphasis opens anywhere
OWN_SYNTAX = {
    "math": MATH,
    "script": re.compile(r"<(su[pb])>.*?</\1>"),
    "break": re.compile(r"<br ?/?>|\n"),
    # 2*3*4 is a product, and not 234. The stars of 4111-****-1111 and ***-**-1234 hide digits.
    "text": re.compile(rf"(?<=[{LETTER}])\*(?=[{LETTER}])|\*{{4,}}|\*+(?:[-./]\*+)+(?=[-./]\d)"),
}
OPERATOR = re.compile(rf"(?<=[{LETTER})\]])\*+(?=[{LETTER}(\[])")  # as in x**2, unless it ends emphasis
MARKUP_IN_TEXT = re.compile(r"[\\`*~$]|(?<![^\W_])_|_(?![^\W_])|\](?=\()|&(?=#?\w+;)|:(?=//)|(?<=[wW]{3})\.")
MARKUP_IN_MATH = re.compile(r"<(?! )|\](?=\()|&(?=#?\w+;)|:(?=//)|[wW]{3}(?=\.)")
# What would open a heading, a quotation, a list, a rule, a table or a link's definition.
LINE_OPENING = re.compile(r"^(?:(?=[#>+=|:-])|\d+(?=[.)](?: |$))|(?=\[[\s\S]*\]:))", re.MULTILINE)


def to_html(text: str) -> str:
    def write(token: Token) -> str:
        match token.type:
            case "text":
                return escape(token.content)
            case "math":
                return f'<span class="math">{escape(token.content)}</span>'
            case "code_inline":
                return f"<code>{escape(token.content)}</code>"
            case "script":
                return f"<{token.tag}>{to_html(token.content)}</{token.tag}>"
            case "break" | "hardbreak":
                return "<br>"
        return f"<{token.tag}>" if token.nesting > 0 else f"</{token.tag}>"

    return "".join(map(write, _tokens(text)))


def to_plain(text: str) -> str:
    """A superscript gets a ^ and a subscript a _, so that ten squared does not read as 102."""
    written = ""
    for token in reversed(_tokens(text)):
        if token.type == "script":
            script = to_plain(token.content)
            has_clear_end = re.match(r"[-+\u2212]?\d+\0(?![.,]?\d)|(?:\w+|\W)\0(?!\w)", f"{script}\0{written}")
            written = ("^" if token.tag == "sup" else "_") + (script if has_clear_end else f"({script})") + written
        else:
            written = ("\n" if token.type in ("break", "hardbreak") else token.content) + written
    return written


def to_markdown_line(text: str) -> str:
    """For a heading or a cell."""
    return "<br>".join(_markdown_lines(text))


def to_markdown_paragraph(text: str) -> str:
    # Not <br>: alone on a line, it opens a block of raw HTML, in which no escape holds.
    return LINE_OPENING.sub(r"\g<0>\\", "  \n".join(_markdown_lines(text)))


def safe_math(latex: str) -> str:
    """A renderer without math reads it as Markdown. A space means nothing in math, and breaks a tag or a link."""
    return MARKUP_IN_MATH.sub(r"\g<0> ", " ".join(latex.split()))


def _markdown_lines(text: str) -> list[str]:
    def write(token: Token) -> str:
        match token.type:
            case "text":
                return re.sub(r"<(?! )", "&lt;", MARKUP_IN_TEXT.sub(r"\\\g<0>", token.content))
            case "math":  # few renderers know \( \) and \[ \]
                dollars = {r"\(": "$", r"\[": "$$"}.get(token.content[:2])
                return safe_math(dollars + token.content[2:-2].strip() + dollars if dollars else token.content)
            case "code_inline":
                gap = " " if "`" in token.content else ""
                return f"{token.markup}{gap}{token.content}{gap}{token.markup}"
            case "script":
                return f"<{token.tag}>{to_markdown_line(token.content)}</{token.tag}>"
            case "break" | "hardbreak":
                return "\n"
        return token.markup

    return [line.strip() for line in "".join(map(write, _tokens(text))).split("\n") if line.strip()]


def _read_own_syntax(state: StateInline, silent: bool) -> bool:
    for name, pattern in (*OWN_SYNTAX.items(), ("text", OPERATOR)):
        found = pattern.match(state.src, state.pos, state.posMax)
        if found and not (pattern is OPERATOR and _is_in_emphasis(state)):
            if not silent:
                # A script's content is read apart, so that the stars of two footnote marks do not pair up.
                token = state.push(name, found[1] if name == "script" else "", 0)
                token.content = found[0][len("<sup>") : -len("</sup>")] if name == "script" else found[0]
            state.pos = found.end()
            return True
    return False


def _is_in_emphasis(state: StateInline) -> bool:
    return sum(-1 if star.close else star.open for star in state.delimiters if star.marker == ord("*")) > 0


PARSER = MarkdownIt("zero").enable(["backticks", "emphasis", "escape"])
PARSER.inline.ruler.before("escape", "own_syntax", _read_own_syntax)


def _tokens(text: str) -> list[Token]:
    return PARSER.parseInline(text)[0].children or []
