"""The model's inline Markdown, as HTML, as plain text, or as Markdown that is safe to render.

Whoever wrote the page chose its text, so little of it counts as markup: emphasis, strikethrough, code, math, and the
tags sup, sub, u, del and br. Links, images, entities and other tags stay text.
"""

import re
from html import escape

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from nemotron_h_vl.documents import bold_runs

# Single dollars follow Pandoc's rule, which leaves "$5 or $6" alone. A backtick could pair with one outside.
# \[1\] is a citation with escaped brackets, so a display needs some sign of math.
MATH = re.compile(
    r"\\\([^`]+?\\\)|\$\$[^`$]+\$\$|\$(?!\s)(?:[^`$\\]|\\[^`])+(?<!\s)\$(?!\d)"
    r"|(?<!\\)\\\[(?=(?:(?!\\\])[^`])*?(?:[=^+]|\\[a-zA-Z,;]))[^`]+?\\\]"
)
# Math, code and escaped signs, within which nothing is markup.
VERBATIM = re.compile(rf"{MATH.pattern}|`[^`]*`|\\[^A-Za-z]")
VERBATIM_OR_BOLD = re.compile(f"{VERBATIM.pattern}|{bold_runs.BOLD_RUNS.pattern}")
LETTER = r"0-9A-Za-z\u00c0-\u052f"  # of scripts with spaces between words; in others, emphasis opens anywhere
SCRIPT = re.compile(r"<(?P<tag>su[pb])>(?P<content>.*?)</(?P=tag)>")
UNDERLINED_OR_STRUCK = re.compile(r"<(?P<tag>u|del)>(?P<content>.*?)</(?P=tag)>", re.DOTALL)
BREAK = re.compile(r"<br ?/?>|\n")
# 2*3*4 is a product, and not 234. The stars of 4111-****-1111 and ***-**-1234 hide digits.
LITERAL_STARS = re.compile(rf"(?<=[{LETTER}])\*(?=[{LETTER}])|\*{{4,}}|\*+(?:[-./]\*+)+(?=[-./]\d)")
OPERATOR = re.compile(rf"(?<=[{LETTER})\]])\*+(?=[{LETTER}(\[])")  # as in x**2, unless it ends emphasis
LITERAL_TILDES = re.compile("~{3,}")  # a rule, and in Markdown a fence
# The type of token that each pattern gives, in the order in which they are tried.
OWN_SYNTAX = (
    ("math", MATH),
    ("script", SCRIPT),
    ("tagged", UNDERLINED_OR_STRUCK),
    ("break", BREAK),
    ("text", LITERAL_STARS),
    ("text", LITERAL_TILDES),
    ("text", OPERATOR),
)

MARKUP_IN_TEXT = re.compile(r"[\\`*~$]|(?<![^\W_])_|_(?![^\W_])|\](?=\()|&(?=#?\w+;)|:(?=//)|(?<=[wW]{3})\.")
MARKUP_IN_MATH = re.compile(r"<(?! )|\](?=\()|&(?=#?\w+;)|:(?=//)|[wW]{3}(?=\.)")
TAG_OPENING = re.compile(r"<(?! )")
# What would open a heading, a quotation, a list, a rule, a table or a link's definition.
LINE_OPENING = re.compile(r"^(?:(?=[#>+=|:-])|\d+(?=[.)](?: |$))|(?=\[[\s\S]*\]:))", re.MULTILINE)
# Matches a script, a NUL and the text that follows, if a reader can tell where the script ends.
SCRIPT_WITH_CLEAR_END = re.compile(r"[-+\u2212]?\d+\0(?![.,]?\d)|(?:\w+|\W)\0(?!\w)")
DOLLARS_FOR_BRACKET = {r"\(": "$", r"\[": "$$"}  # few renderers know the brackets


def to_html(text: str) -> str:
    return "".join(_html_token(token) for token in _tokens(text))


def to_plain(text: str) -> str:
    """A superscript gets a ^ and a subscript a _, so that ten squared does not read as 102."""
    written = ""
    for token in reversed(_tokens(text)):  # how a script is written depends on what follows it
        written = _plain_token(token, following=written) + written
    return written


def to_markdown_line(text: str) -> str:
    """For a heading or a cell."""
    return "<br>".join(_markdown_lines(text))


def to_markdown_paragraph(text: str) -> str:
    # Not <br>: alone on a line, it opens a block of raw HTML, in which no escape holds.
    paragraph = "  \n".join(_markdown_lines(text))
    return LINE_OPENING.sub(r"\g<0>\\", paragraph)


def safe_math(latex: str) -> str:
    """A renderer without math reads it as Markdown. A space means nothing in math, and breaks a tag or a link."""
    one_line = " ".join(latex.split())
    return MARKUP_IN_MATH.sub(r"\g<0> ", one_line)


def _html_token(token: Token) -> str:
    match token.type:
        case "text":
            return escape(token.content)
        case "math":
            return f'<span class="math">{escape(token.content)}</span>'
        case "code_inline":
            return f"<code>{escape(token.content)}</code>"
        case "script" | "tagged":
            return f"<{token.tag}>{to_html(token.content)}</{token.tag}>"
        case "break" | "hardbreak":
            return "<br>"
        case "s_open":
            return "<del>"
        case "s_close":
            return "</del>"
        case _:  # emphasis opens or closes
            return f"<{token.tag}>" if token.nesting > 0 else f"</{token.tag}>"


def _plain_token(token: Token, following: str) -> str:
    match token.type:
        case "script":
            sign = "^" if token.tag == "sup" else "_"
            script = to_plain(token.content)
            if SCRIPT_WITH_CLEAR_END.match(f"{script}\0{following}"):
                return sign + script
            return f"{sign}({script})"
        case "tagged":
            return to_plain(token.content)
        case "break" | "hardbreak":
            return "\n"
        case _:
            return token.content


def _markdown_lines(text: str) -> list[str]:
    markdown = "".join(_markdown_token(token) for token in _tokens(text))
    return [line.strip() for line in markdown.split("\n") if line.strip()]


def _markdown_token(token: Token) -> str:
    match token.type:
        case "text":
            escaped = MARKUP_IN_TEXT.sub(r"\\\g<0>", token.content)
            return TAG_OPENING.sub("&lt;", escaped)
        case "math":
            return safe_math(_with_dollars(token.content))
        case "code_inline":
            gap = " " if "`" in token.content else ""
            return f"{token.markup}{gap}{token.content}{gap}{token.markup}"
        case "script" | "tagged":
            return f"<{token.tag}>{to_markdown_line(token.content)}</{token.tag}>"
        case "break" | "hardbreak":
            return "\n"
        case _:  # emphasis opens or closes
            return token.markup


def _with_dollars(math: str) -> str:
    dollars = DOLLARS_FOR_BRACKET.get(math[:2])
    if dollars is None:
        return math
    return dollars + math[2:-2].strip() + dollars


def _read_own_syntax(state: StateInline, silent: bool) -> bool:
    """A rule of markdown-it: returns whether it took some text. With `silent`, it adds no token."""
    for token_type, pattern in OWN_SYNTAX:
        found = pattern.match(state.src, state.pos, state.posMax)
        if not found:
            continue
        if pattern is OPERATOR and _is_in_emphasis(state):
            continue
        if not silent:
            _push_token(state, token_type, found)
        state.pos = found.end()
        return True
    return False


def _push_token(state: StateInline, token_type: str, found: re.Match[str]) -> None:
    if token_type in ("script", "tagged"):
        # Its content is read apart, so that the stars of two footnote marks do not pair up.
        token = state.push(token_type, found["tag"], 0)
        token.content = found["content"]
    else:
        token = state.push(token_type, "", 0)
        token.content = found[0]


def _is_in_emphasis(state: StateInline) -> bool:
    depth = 0
    for delimiter in state.delimiters:
        if delimiter.marker != ord("*"):
            continue
        if delimiter.close:
            depth -= 1
        elif delimiter.open:
            depth += 1
    return depth > 0


PARSER = MarkdownIt("zero").enable(["backticks", "emphasis", "escape", "strikethrough"])
PARSER.inline.ruler.before("escape", "own_syntax", _read_own_syntax)


def _tokens(text: str) -> list[Token]:
    if "****" in text:
        text = VERBATIM_OR_BOLD.sub(lambda found: bold_runs.separate(found) if found["runs"] else found[0], text)
    return PARSER.parseInline(text)[0].children or []
