"""For NVIDIA's video example, which imports `video_io` with the model's folder on `sys.path`."""

import runpy
from pathlib import Path

_ROOT = Path(__file__).parent
_checkout = runpy.run_path(str(_ROOT / "checkout.py"))  # by path, since another `checkout` may be importable
_video_io = _checkout["import_flat_copy"](_ROOT, "video_io")

load_frames_from_directory = _video_io.load_frames_from_directory
frames_to_data_urls_with_metadata = _video_io.frames_to_data_urls_with_metadata
