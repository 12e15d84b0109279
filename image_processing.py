"""An entry point for `auto_map`. The code is in src/nemotron_h_vl/nano/image_processing.py."""

from .checkout import class_finder

__getattr__ = class_finder(__name__, "NemotronNanoVLV2ImageProcessor")
