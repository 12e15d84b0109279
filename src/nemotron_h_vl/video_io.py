"""The two helpers that NVIDIA's video example imports."""

from nemotron_h_vl.media.video_io import frames_to_data_urls_with_metadata, load_frames_from_directory

__all__ = ["frames_to_data_urls_with_metadata", "load_frames_from_directory"]
