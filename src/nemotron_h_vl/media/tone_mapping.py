"""HDR and wide-gamut video -> the colours of an ordinary display, which are those that the models were trained on.

Without this a phone's video looks grey and pale. FFmpeg's own conversion takes seconds to set up for each file.
"""

import functools

import numpy as np
from PIL import Image, ImageFilter

# Code points of ITU-T H.273.
PQ_TRANSFER = 16
HLG_TRANSFER = 18
BT2020_PRIMARIES = 9

BT2020_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
WHITE_NITS = 203  # a sheet of paper in HDR
DISPLAY_GAMMA = 2.4
KNEE = 0.5  # light up to this share of white is kept as it is, and all above it is squeezed into the rest
TABLE_SIZE = 52  # a node at every fifth 8-bit value


def needs_tone_mapping(transfer: int, primaries: int) -> bool:
    return transfer in (PQ_TRANSFER, HLG_TRANSFER) or primaries == BT2020_PRIMARIES


def tone_map(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """RGB or RGBA values (height, width, channels) of 8 bits."""
    return np.asarray(Image.fromarray(pixels).filter(_colour_table(transfer, primaries)))


@functools.cache
def _colour_table(transfer: int, primaries: int) -> ImageFilter.Color3DLUT:
    steps = np.linspace(0, 1, TABLE_SIZE)
    blue, green, red = np.meshgrid(steps, steps, steps, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1)

    if transfer == PQ_TRANSFER:
        light = _pq_to_nits(signal) / WHITE_NITS
    elif transfer == HLG_TRANSFER:
        light = _hlg_to_nits(signal) / WHITE_NITS
    else:
        light = signal**DISPLAY_GAMMA
    if primaries == BT2020_PRIMARIES:
        light = light @ BT2020_TO_BT709.T
    if transfer in (PQ_TRANSFER, HLG_TRANSFER):
        light = _squeeze_highlights(light)
    shown = light.clip(0, 1) ** (1 / DISPLAY_GAMMA)
    return ImageFilter.Color3DLUT(TABLE_SIZE, shown.astype(np.float32))


def _pq_to_nits(signal: np.ndarray) -> np.ndarray:
    """The EOTF of BT.2100, table 4."""
    power = signal ** (1 / 78.84375)
    ratio = (power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)
    return np.asarray(10000 * ratio ** (1 / 0.1593017578125))


def _hlg_to_nits(signal: np.ndarray) -> np.ndarray:
    """The EOTF of BT.2100, table 5, for its reference display of 1,000 nits."""
    logarithmic_part = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, logarithmic_part)
    luminance = scene @ BT2020_LUMINANCE
    return np.asarray(1000 * luminance[..., None] ** 0.2 * scene)


def _squeeze_highlights(light: np.ndarray) -> np.ndarray:
    """Reinhard's curve above the knee, for each channel."""
    excess = (light - KNEE).clip(min=0)
    room = 1 - KNEE
    return np.asarray(light.clip(max=KNEE) + room * excess / (excess + room))
