"""`python -m benchmarks NAME [options]`. Each benchmark is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import sys

COMMAND = "python -m benchmarks"
SUMMARIES = {
    "gpu-check": "Check a GPU installation, and time the models beside their targets and the hardware's limits",
    "cpu": "Prefill, decoding and the vision encoder on a CPU, beside transformers and their limits",
    "cpu-formats": "NVFP4, FP8 and BF16 on a CPU, beside llama.cpp and the speed of reading memory",
    "cpu-experts": "Nano Omni's layers as BF16 and NVFP4 on a CPU, beside transformers and the speed of reading memory",
    "perplexity": "What 8-bit activations cost a small public language model",
    "scan": "One Mamba layer's scan, beside transformers' torch code",
    "photograph": "First token, decoding and memory for a photograph of 13 tiles",
    "second-question": "The wait for a conversation's second answer, with its cache and without",
    "batch": "The batch command on the demo model: beside one input at a time, and its peak memory",
    "serve": "The server: the wait for a second answer, and decoding beside generate",
    "serve-soak": "500 mixed requests from 8 clients, with the server's answers checked and its memory",
    "pruning": "The prefill of a video, pruned and not",
    "video-memory": "The processor's peak memory for videos of up to an hour",
    "training": "A training step beside transformers, and the loss beside the plain one",
    "whole-model": "The 12B model as an NVFP4 checkpoint: written, loaded and run",
    "packed-instructions": "Instructions for each weight in the GPU's FP8 and NVFP4 kernels; needs no GPU",
    "parse": "Parse: speculative decoding, and whole pages",
    "parse-text": "Parse's draft tokens from a PDF's own text: tokens a step, and speed",
    "parse-encoder": "Parse's vision encoder on a CPU, by part, beside its arithmetic at the CPU's peak",
}


def listing() -> str:
    lines = [f"  {name:<21}{summary}" for name, summary in SUMMARIES.items()]
    return "\n".join([f"usage: {COMMAND} NAME [options]", "", *lines, "", f"For the options: {COMMAND} NAME --help"])


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(listing())
        return 0
    name = arguments[0]
    if name not in SUMMARIES:
        print(f"There is no benchmark {name!r}.\n\n{listing()}", file=sys.stderr)
        return 2
    benchmark = importlib.import_module(f"benchmarks.{name.replace('-', '_')}")
    parser = argparse.ArgumentParser(
        f"{COMMAND} {name}", description=benchmark.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    benchmark.add_arguments(parser)
    return benchmark.run(parser.parse_args(arguments[1:])) or 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
