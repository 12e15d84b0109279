"""An entry point for `auto_map`. The code is in src/nemotron_h_vl/nano/modeling_nemotron_h_vl.py."""

from .checkout import class_finder

__getattr__ = class_finder(__name__, "NemotronH_Nano_VL_V2")
