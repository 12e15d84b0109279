"""The processor's output, in the forms that TRL's online trainers can take apart."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, Self

from transformers import BatchFeature

from nemotron_h_vl.nano.tokens import IMAGE_TOKEN

TILE_COUNTS = "num_patches"


class ModelInputs(BatchFeature):
    """A `BatchFeature` that can hold `num_patches` without listing it among its keys. It stays readable by name.

    GRPO and RLOO copy the processor's output, as `type(inputs)(items)`, and pass each key of the copy to a function
    that takes only the keys that TRL knows. So the processor's own output lists `num_patches`, and such a copy does
    not. The model needs none: it only checks the counts.
    """

    def __init__(
        self, data: Mapping[str, Any] | None = None, tensor_type: str | None = None, lists_tile_counts: bool = False
    ) -> None:
        super().__init__(BatchFeature(dict(data or {}), tensor_type).data)
        self.lists_tile_counts = lists_tile_counts

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.data if self.lists_tile_counts or key != TILE_COUNTS)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __or__(self, other: Any) -> Any:
        return BatchFeature(self.data) | other

    def __ror__(self, other: Any) -> Any:
        return other | BatchFeature(self.data)

    def __reduce__(self) -> tuple[type[BatchFeature], tuple[dict[str, Any]]]:
        """Whoever loads a pickle may not have this class."""
        return BatchFeature, (self.data,)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        self.data = BatchFeature(self.data).to(*args, **kwargs).data
        return self


def with_tiles_per_prompt(inputs: BatchFeature, prompts: list[str]) -> ModelInputs:
    """After a tool call, TRL goes on with some of the prompts. It finds their tiles by `num_tiles`."""
    remaining = iter(inputs[TILE_COUNTS])
    num_tiles = [sum(islice(remaining, prompt.count(IMAGE_TOKEN))) for prompt in prompts]
    return ModelInputs({**inputs, "num_tiles": num_tiles})
