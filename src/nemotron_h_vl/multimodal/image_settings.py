"""The settings that an image processor holds and saves for its whole processor: the limits, and `for_vllm`."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, ClassVar

from transformers.image_processing_utils import BaseImageProcessor

from nemotron_h_vl.media.limits import LIMIT_NAMES, Limits, check_limit, check_switch
from nemotron_h_vl.media.video_sampling import Sampling
from nemotron_h_vl.media.vllm_video import VllmSampling


class LimitedImageProcessor(BaseImageProcessor):
    own_auto_map: ClassVar[Mapping[str, str]]

    def __init__(self, for_vllm: bool, **other_saved_keys: Any) -> None:
        limits = {name: other_saved_keys.pop(name, default) for name, default in asdict(Limits()).items()}
        super().__init__(**other_saved_keys)
        for name, value in limits.items():
            setattr(self, name, value)
        self.for_vllm = for_vllm  # an image is the same either way

    def __setattr__(self, name: str, value: object) -> None:
        if name == "for_vllm":
            check_switch(name, value)
        if name in LIMIT_NAMES:
            value = check_limit(name, value)
        super().__setattr__(name, value)

    def to_dict(self) -> dict[str, Any]:
        """Settings that the published file does not have are saved only if they were changed."""
        defaults = asdict(Limits()) | {"for_vllm": False}
        saved = super().to_dict()
        for name, default in defaults.items():
            if saved.get(name) == default:
                del saved[name]
        saved["auto_map"] = dict(self.own_auto_map)
        return saved

    def limits(self, **of_call: Any) -> Limits:
        """The limits in force for a call with these options."""
        values = {name: getattr(self, name) for name in LIMIT_NAMES}
        for name, value in of_call.items():
            if value is not None or name not in LIMIT_NAMES:  # `Limits` refuses an unknown name
                values[name] = value
        return Limits(**values)

    def sampling(self, limits: Limits, fps: float | None, num_frames: int | None) -> Sampling:
        """How a call with these options chooses a video's frames."""
        sampling_class = VllmSampling if self.for_vllm else Sampling
        return sampling_class(limits, fps, num_frames)
