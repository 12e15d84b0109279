"""A real photograph, as 13 tiles, through `generate` at the published widths with random weights.

python benchmarks/photograph.py [--layers 'M-M*-' | --layers all] [--device cpu] [--mamba-backend auto] [--batch 1]
"""

import statistics

import torch
from full_width import AS_INPUTS, Stopwatch, build, make_parser, photograph
from measure import clock, peak_bytes


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--new-tokens", type=int, default=32)
    args = parser.parse_args()
    device, on_gpu = args.device, args.device.type == "cuda"
    model, processor = build(args)

    content = [{"type": "image", "image": photograph()}, {"type": "text", "text": "What is in the picture?"}]
    start = clock(device)
    inputs = processor.apply_chat_template([[{"role": "user", "content": content}]] * args.batch, **AS_INPUTS).to(
        device
    )
    processing = clock(device) - start

    # On a GPU the first run compiles and tunes kernels, and is left out.
    first_tokens, steps = [], []
    for _ in range(6 if on_gpu else 1):
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        stopwatch = Stopwatch(device)
        lengths = {"min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens}
        tokens = model.generate(**inputs, **lengths, streamer=stopwatch)
        first_tokens.append(stopwatch.times[0])
        steps.append((stopwatch.times[-1] - stopwatch.times[0]) / (args.new_tokens - 1))

    print(f"input        {len(inputs.pixel_values)} tiles, {' x '.join(map(str, inputs.input_ids.shape))} tokens")
    print(f"new tokens   {tokens[0, -args.new_tokens :][:8].tolist()} ...")
    print(f"processor    {processing:.3f} s")
    print(f"first token  {statistics.median(first_tokens[-5:]):.3f} s (first run: {first_tokens[0]:.1f} s)")
    print(f"decoding     {args.batch / statistics.median(steps[-5:]):.1f} tokens/s")
    print(
        f"peak memory  {peak_bytes(device) / 1e9:.1f} GB, with {model.get_memory_footprint() / 1e9:.1f} GB of weights"
    )


if __name__ == "__main__":
    main()
