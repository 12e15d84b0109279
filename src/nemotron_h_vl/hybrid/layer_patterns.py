"""The order of the layers, which a config gives as a string of letters or as a list of names."""

from collections.abc import Mapping, Sequence

NAMES = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
# The last two are the names that transformers saves.
LETTERS = {name: letter for letter, name in NAMES.items()} | {"linear_attention": "M", "full_attention": "*"}


def check_pattern(key: str, pattern: object) -> None:
    if not isinstance(pattern, str) or not pattern or set(pattern) - NAMES.keys():
        raise ValueError(f"{key} is {pattern!r}; the supported layers are M, *, - and E.")


def pattern_of(key: str, names: Sequence[str]) -> str:
    if isinstance(names, str) or not names:
        raise ValueError(f"{key} is {names!r}; it must be a list such as ['mamba', 'moe', 'attention'].")
    for name in names:
        if name not in LETTERS:
            raise ValueError(f"{key} has the layer type {name!r}; the supported ones are {', '.join(LETTERS)}.")
    return "".join(LETTERS[name] for name in names)


def agreed_pattern(key: str, pattern: str | None, lists: Mapping[str, Sequence[str] | None]) -> str | None:
    """The one order that `pattern` and the lists, by their keys, describe. None if none of them is given."""
    for other_key, names in lists.items():
        if names is None:
            continue
        other = pattern_of(other_key, names)
        if pattern not in (None, other):
            raise ValueError(f"{key} gives the layers {pattern}, but {other_key} gives {other}. Leave out one.")
        key = other_key
        pattern = other
    return pattern
