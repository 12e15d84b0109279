"""What speculative decoding has gained."""

from dataclasses import dataclass


@dataclass
class DraftStats:
    drafted: int = 0  # and then accepted or rejected
    accepted: int = 0
    steps: int = 0  # calls of the model after the prompt

    @property
    def acceptance_rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0

    @property
    def tokens_per_step(self) -> float:
        return 1 + self.accepted / self.steps if self.steps else 1.0

    def __add__(self, other: "DraftStats") -> "DraftStats":
        return DraftStats(self.drafted + other.drafted, self.accepted + other.accepted, self.steps + other.steps)
