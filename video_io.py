"""For NVIDIA's video example, which imports `video_io` with the model's folder on `sys.path`."""

import runpy
import sys
from pathlib import Path

_MEDIA = Path(__file__).parent / "src" / "nemotron_h_vl" / "media"

sys.path.insert(0, str(_MEDIA))
try:
    _module = runpy.run_path(str(_MEDIA / "video_io.py"))
finally:
    sys.path.remove(str(_MEDIA))

load_frames_from_directory = _module["load_frames_from_directory"]
frames_to_data_urls_with_metadata = _module["frames_to_data_urls_with_metadata"]
