"""An entry point for `auto_map`. The code is in src/nemotron_h_vl/parse/image_processing_nemotron_parse.py."""

from .checkout import class_finder

__getattr__ = class_finder(__name__, "NemotronParseImageProcessor")
