"""The LaTeX commands that are known within a table, and what each means.

A command's arguments are given as [ for an optional one and { for a required one.
"""

from pylatexenc import latex2text

# These draw lines, and are dropped with their arguments.
RULES = {
    "hline": "",
    "toprule": "",
    "midrule": "",
    "bottomrule": "",
    "cline": "{",
    "cmidrule": "[{",
    "addlinespace": "",
}
# These set the font or the alignment of what follows, and are dropped.
DECLARATIONS = (
    *("centering", "raggedright", "raggedleft", "arraybackslash", "noindent"),
    *("bf", "bfseries", "it", "itshape", "em", "rm", "tt", "normalfont"),
    *("tiny", "scriptsize", "footnotesize", "small", "normalsize", "large", "Large"),
)
# The marks around the argument. Markdown reads those without a tag only in some surroundings.
EMPHASIS = {"textbf": "**", "textstrong": "**", "textit": "*", "textsl": "*", "emph": "*", "sout": "~~", "st": "~~"}
TAGS = {
    "textsuperscript": "sup",
    "textsubscript": "sub",
    "underline": "u",
    "uline": "u",
    "ul": "u",
    "sout": "del",
    "st": "del",
}
FONTS = ("mbox", "text", "textrm", "textsf", "texttt", "textsc", "textnormal")
# The last argument of these is content, and any others are layout.
WRAPPERS = {
    "multicolumn": "{{{",
    "multirow": "[{[{[{",
    "thead": "[{",
    "makecell": "[{",
    "shortstack": "[{",
    "rotatebox": "{{",
    **dict.fromkeys((*FONTS, *EMPHASIS, *TAGS), "{"),
}
BREAKS = ("\\", "linebreak", "newline", "par")
SPACES = {",": " ", ";": " ", ":": " ", " ": " ", "!": "", "quad": " ", "qquad": " ", "hfill": " "}

# Those that pylatexenc lacks, or reads as another character.
SYMBOLS = {
    "textless": "<",
    "textgreater": ">",
    "textbar": "|",
    "textasciitilde": "~",
    "textasciicircum": "^",
    "textasteriskcentered": "*",
    "textunderscore": "_",
    "textdollar": "$",
    "textbraceleft": "{",
    "textbraceright": "}",
    "textquotesingle": "'",
    "textquotedbl": '"',
    "checkmark": "✓",
}
LIBRARY_SYMBOLS = latex2text.get_default_latex_context_db()


def symbol_of(command: str) -> str | None:
    r"""The character that a command such as \pm stands for."""
    if command in SYMBOLS:
        return SYMBOLS[command]
    if not command.isalpha():
        return None
    replacement = getattr(LIBRARY_SYMBOLS.get_macro_spec(command), "simplify_repl", None)
    if isinstance(replacement, str) and len(replacement) == 1:
        return replacement
    return None
