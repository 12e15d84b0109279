"""Keywords that other libraries send to every processor, whether or not they need what the keyword stands for.

One is accepted if its value asks for nothing that these processors lack. Any other value is refused.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

NO_AUDIO = "the model takes no audio"


class Fixed(NamedTuple):
    value: object  # the one that describes what happens anyway; None stands for nothing or an empty list
    reason: str


FOREIGN_OPTIONS = {
    "audio": Fixed(None, NO_AUDIO),
    "audios": Fixed(None, NO_AUDIO),  # lmms-eval
    "audio_kwargs": Fixed(None, NO_AUDIO),
    "load_audio_from_video": Fixed(False, NO_AUDIO),  # transformers serve
    "use_audio_in_video": Fixed(False, NO_AUDIO),
    "do_sample_frames": Fixed(True, "fps, num_frames and max_frames decide which frames are used"),
    "return_metadata": Fixed(False, "the frames' times are in the prompt"),
    "return_mm_token_type_ids": Fixed(False, "the model finds its placeholders by their ids"),
    "return_text_replacement_offsets": Fixed(False, "return_offsets_mapping describes the expanded text"),
    "return_overflowing_tokens": Fixed(False, "a prompt and its media make one row"),
    "is_split_into_words": Fixed(False, "a prompt is one string"),
    "sanitize_control_tokens": Fixed(False, "only apply_chat_template can tell a message's text from the template's"),
}
NANO_OPTIONS = FOREIGN_OPTIONS | {"crop_to_patches": Fixed(True, "max_num_tiles=1 switches tiling off")}  # TRL


def without_foreign(options: Mapping[str, Any], foreign: Mapping[str, Fixed]) -> dict[str, Any]:
    """The other options. Raises if a foreign one asks for something."""
    for name in sorted(options.keys() & foreign.keys()):
        value = options[name]
        fixed = foreign[name]
        if value is not fixed.value and not is_empty(value):
            allowed = "empty" if fixed.value is None else fixed.value
            raise ValueError(f"{name} can only be {allowed}, not {value!r:.60}: {fixed.reason}.")
    return {name: value for name, value in options.items() if name not in foreign}


def is_empty(value: object) -> bool:
    """An empty list for each prompt is as good as none."""
    if isinstance(value, list | tuple):
        return all(is_empty(item) for item in value)
    return value is None or (isinstance(value, Mapping) and not value)
