"""The language model's prefill of a video, pruned and not.

This is the time of `generate` to its first token, less the tower and the projector. Choosing the tokens is included.

python benchmarks/pruning.py [--frames 16] [--rate 0.75] [--layers 'M-M*-' | --layers all] [--device cpu]
"""

from functools import partial
from itertools import cycle

import torch
from full_width import AS_INPUTS, build, make_parser, photograph
from measure import median_seconds

from nemotron_h_vl.layers.placeholders import TILES_PER_CALL

# Its time is left out, so it need not be the published size.
SMALL_TOWER = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 64}


@torch.no_grad()
def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--rate", type=float, default=0.75)
    args = parser.parse_args()
    model, processor = build(args, vision_config=SMALL_TOWER)

    scene = photograph()
    frames = [scene.crop((shift, 0, shift + 400, 400)) for shift in range(args.frames)]
    content = [{"type": "video", "video": frames}, {"type": "text", "text": "What is in the video?"}]
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **AS_INPUTS, fps=2).to(args.device)
    groups = cycle([model.extract_feature(each) for each in inputs.pixel_values_videos.split(TILES_PER_CALL)])
    model.extract_feature = lambda _: next(groups)
    positions = dict.fromkeys((0, args.rate), 0)

    def prefill(rate: float) -> None:
        fed = []
        first_layer = model.language_model.backbone.layers[0]
        with first_layer.register_forward_pre_hook(lambda _, given: fed.append(given[0].shape[1])):
            model.generate(**inputs, video_pruning_rate=rate, max_new_tokens=1)
        positions[rate] = sum(fed)

    repeats = 5 if args.device.type == "cuda" else 2
    times = median_seconds([partial(prefill, rate) for rate in positions], args.device, repeats)
    for (rate, count), seconds in zip(positions.items(), times, strict=True):
        print(f"rate {rate:<5} {count} positions, {seconds:.3f} s")
    token_ratio, speed_up = positions[0] / positions[args.rate], times[0] / times[1]
    print(
        f"speed-up   {speed_up:.2f}, which is {speed_up / token_ratio:.0%} of the ratio of positions, {token_ratio:.2f}"
    )


if __name__ == "__main__":
    main()
