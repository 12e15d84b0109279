"""The repo ids of NVIDIA's checkpoints. Nothing here imports torch."""

NANO = "nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-BF16"
PACKED_NANO = {
    "FP8": "nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-FP8",
    "NVFP4": "nvidia/NVIDIA-Nemotron-Nano-12B-v2-VL-NVFP4-QAD",
}
PARSE = "nvidia/Nemotron-3.5-Parse"
