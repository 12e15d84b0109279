"""NVIDIA's FP8 and NVFP4 checkpoints, and the layers that hold their weights."""
