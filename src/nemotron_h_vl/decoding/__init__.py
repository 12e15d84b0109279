"""The static step, its CUDA graph and speculative decoding, for every model."""
