"""Pages to Markdown, HTML and JSON, with Nemotron Parse.

The names that read files are imported on first use, so that opening a saved document does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nemotron_h_vl.documents.blocks import Block
from nemotron_h_vl.documents.document import Document, Page
from nemotron_h_vl.documents.rendering import RenderOptions
from nemotron_h_vl.documents.tables import Cell, Table

if TYPE_CHECKING:
    from nemotron_h_vl.documents.drawing import draw_boxes
    from nemotron_h_vl.documents.parsers import ModelParser, ServerParser
    from nemotron_h_vl.documents.pictures import save_pictures

__all__ = [
    "Block",
    "Cell",
    "Document",
    "ModelParser",
    "Page",
    "RenderOptions",
    "ServerParser",
    "Table",
    "draw_boxes",
    "save_pictures",
]
_MODULE_OF = {"ModelParser": "parsers", "ServerParser": "parsers", "draw_boxes": "drawing", "save_pictures": "pictures"}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = import_module(f".{_MODULE_OF[name]}", __name__)
    return getattr(module, name)
