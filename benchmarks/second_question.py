"""The wait for the first token of a second question on a 13-tile photograph, with the last turn's cache and without.

Both waits include the processor.

python benchmarks/second_question.py [--layers 'M-M*-' | --layers all] [--device cpu]
"""

import statistics

from full_width import Stopwatch, build, make_parser, photograph

from nemotron_h_vl import Conversation

ANSWER = "A red circle and a blue square. " * 4  # in place of the random model's, whose tokens have no text


def main() -> None:
    args = make_parser(__doc__).parse_args()
    model, processor = build(args)
    waits: dict[str, list[float]] = {"second question": [], "fresh run": []}
    replies = {}
    # On a GPU the first run compiles and tunes kernels, and is left out.
    for _ in range(6 if args.device.type == "cuda" else 1):
        chat = Conversation(model, processor)
        chat.ask("What is in the picture?", images=photograph(), max_new_tokens=1)
        chat.messages[-1]["content"] = ANSWER
        for name, each in zip(waits, (chat, Conversation(model, processor, chat.messages)), strict=True):
            stopwatch = Stopwatch(args.device)
            replies[name] = each.ask("What colour is the square?", max_new_tokens=1, streamer=stopwatch)
            waits[name].append(stopwatch.times[0])

    cached, fresh = (statistics.median(each[-5:]) for each in waits.values())
    for (name, reply), wait in zip(replies.items(), (cached, fresh), strict=True):
        print(f"{name:<17}{wait:.3f} s, for {reply.prompt_tokens - reply.reused_tokens} positions")
    print(f"{'speed-up':<17}{fresh / cached:.1f}")


if __name__ == "__main__":
    main()
