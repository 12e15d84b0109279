"""Reading images and video, within limits."""
