"""Make the lines around a chart's tables readable. The model writes them as fields:

<chart type="bar">
title: Sales
axis[x]: Year
bind: ...
table[p1]:
| a Markdown table |
</chart>
"""

import re

TAG = re.compile(r'<chart(?P<attributes>(?: +[\w-]+="[^"\n]*")*) *>|</chart>')
ATTRIBUTE = re.compile(r'([\w-]+)="([^"]*)"')
FIELD = re.compile(r"^(?P<name>[a-z][a-z_-]*)(?:\[(?P<of>[^\]\n]*)\])?:(?:[ \t]+|$)(?P<value>.*)", re.MULTILINE)


def is_chart(kind: str | None, text: str) -> bool:
    return kind == "Chart" or TAG.match(text) is not None


def describe(lines: str) -> str:
    """Each field becomes a paragraph of Markdown. Any other text stays as it is."""
    return FIELD.sub(_describe_field, TAG.sub(_describe_tag, lines))


def _describe_tag(tag: re.Match[str]) -> str:
    attributes = ATTRIBUTE.findall(tag["attributes"] or "")
    return "\n" + "".join(f"\nChart {name}: {value}\n" for name, value in attributes) + "\n"


def _describe_field(field: re.Match[str]) -> str:
    name = field["name"]
    of = field["of"] or ""
    value = field["value"].strip()
    if name == "bind":  # which column is drawn on which axis: the model's note to itself, and no text of the page
        return ""
    if name == "title" and value and not of:
        return f"\n{value}\n" if "*" in value else f"\n**{value}**\n"

    if name == "axis" and of:
        label = f"{of[0].upper()}{of[1:]} axis"
    elif name == "table" and of:
        label = f"Panel {of}"
    elif name == "table" and not value:
        return ""
    else:
        label = f"{name.capitalize()} {of}".strip()
    return f"\n{label}: {value}\n"
