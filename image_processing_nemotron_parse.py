"""An entry point for `auto_map`. The code is in src/nemotron_h_vl/parse/image_processing_nemotron_parse.py."""

from .checkout import find_class


def __getattr__(name: str) -> object:
    return find_class(__name__, name)
