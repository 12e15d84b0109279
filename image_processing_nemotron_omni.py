"""An entry point for `auto_map`. The code is in src/nemotron_h_vl/omni/image_processing_nemotron_omni.py."""

from .checkout import class_finder

__getattr__ = class_finder(__name__, "NemotronH_Nano_Omni_Reasoning_V3ImageProcessor")
