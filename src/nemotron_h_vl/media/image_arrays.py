"""An image that is given as an array or a tensor -> RGB values."""

import numpy as np
from PIL import Image
from torch import Tensor

from nemotron_h_vl.media.image_viewing import as_shown


def channels_last(image: np.ndarray | Tensor) -> np.ndarray:
    """(height, width, channels). The channels are the first or last axis that has size 3, or else size 1 or 4."""
    array = _to_numpy(image)
    if array.ndim == 2:
        return array[..., None]
    if array.ndim == 3:
        ends = (array.shape[0], array.shape[2])
        channel_counts = (3,) if 3 in ends else (1, 4)
        could_be_first = array.shape[0] in channel_counts
        could_be_last = array.shape[2] in channel_counts
        if could_be_first and not could_be_last:
            return array.transpose(1, 2, 0)
        if could_be_last and not could_be_first:
            return array
    raise ValueError(
        f"An array of shape {array.shape} is not clearly (height, width, channels) or (channels, height, width), "
        "with 1, 3 or 4 channels. Pass a PIL image instead."
    )


def to_rgb(array: np.ndarray) -> np.ndarray:
    """(height, width, 1, 3 or 4) -> (height, width, 3), on white where it is transparent."""
    array = _to_uint8_or_float(array)
    height, width, channels = array.shape
    if channels != 4:
        return np.broadcast_to(array, (height, width, 3))
    if array.dtype == np.uint8:
        return np.asarray(as_shown(Image.fromarray(array)))
    colour = array[..., :3]
    opacity = array[..., 3:]
    on_white: np.ndarray = 1 - (1 - colour) * opacity
    return on_white


def _to_numpy(image: np.ndarray | Tensor) -> np.ndarray:
    if not isinstance(image, Tensor):
        return image
    if image.is_floating_point():
        image = image.float()  # NumPy has no bfloat16
    return image.numpy(force=True)


def _to_uint8_or_float(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.type == np.uint16:
        return np.asarray((array / np.float32(257)).round(), np.uint8)
    if array.dtype == bool:
        return np.where(array, np.uint8(255), np.uint8(0))
    if array.dtype.kind == "f" and 0 <= array.min() <= array.max() <= 1:
        return array
    raise ValueError(
        f"An image array holds uint8 or uint16 values, or floats from 0 to 1. This one is {array.dtype}, from "
        f"{array.min():g} to {array.max():g}."
    )
