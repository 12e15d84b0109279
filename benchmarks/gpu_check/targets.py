"""The figures that have a target: for an H100, in bfloat16 unless named, with 3,400 tokens of context."""

from typing import NamedTuple

GENERATE = "Decoding, `generate` with no option"
STREAMED = "Decoding, streamed as by the commands"
CONVERSATION = "Decoding, `Conversation`"
BATCH = "Decoding, batch 32"
FIRST_TOKEN = "First token, 13 tiles, warm"
EMPTY_CACHE = "First token in a new process, empty Triton cache"
FILLED_CACHE = "First token in a new process, filled Triton cache"
PARSE = "Parse, decoding one page"
PARSE_PAGES = "Parse, a PDF of A4 pages with 2,000 tokens each"
EXPERTS = "Decoding, Nano Omni"
PACKED = "Decoding, {}"
PACKED_MEMORY = "Peak memory, {} and 13 tiles"
DECODING_LOSS = "Decoding speed lost without causal-conv1d"
PREFILL_LOSS = "Prefill speed lost without causal-conv1d"


class Target(NamedTuple):
    value: float
    unit: str

    def is_met_by(self, measured: float) -> bool:
        return measured >= self.value if is_rate(self.unit) else measured <= self.value


def is_rate(unit: str) -> bool:
    """More of a rate is better, and less of anything else."""
    return unit.endswith("/s")


TARGETS = {
    GENERATE: Target(110, "tokens/s"),
    STREAMED: Target(110, "tokens/s"),
    CONVERSATION: Target(110, "tokens/s"),
    BATCH: Target(2000, "tokens/s"),
    FIRST_TOKEN: Target(180, "ms"),
    EMPTY_CACHE: Target(12, "s"),
    FILLED_CACHE: Target(3, "s"),
    PARSE: Target(1500, "tokens/s"),
    PARSE_PAGES: Target(4, "pages/s"),
    EXPERTS: Target(275, "tokens/s"),  # 60% of the limit at 3 TB/s
    PACKED.format("FP8"): Target(165, "tokens/s"),
    PACKED.format("NVFP4"): Target(220, "tokens/s"),
    PACKED_MEMORY.format("NVFP4"): Target(14, "GB"),
    DECODING_LOSS: Target(5, "%"),
    PREFILL_LOSS: Target(5, "%"),
}
