"""A decoded frame as a player shows it."""

import importlib

import numpy as np
from PIL import Image

from nemotron_h_vl.media.clean_aperture import Aperture
from nemotron_h_vl.media.image_viewing import as_shown
from nemotron_h_vl.media.tone_mapping import needs_tone_mapping, tone_map
from nemotron_h_vl.media.video_packets import Frame

# swscale's flags. Its quick conversion is about two levels too dark, which tone mapping would magnify.
QUICK = 0x2  # bilinear
ACCURATE = 0x2 | 0x2000 | 0x40000  # with chroma for every pixel, and exact rounding


class FrameViewer:
    """For one pass over a file. Without `corrects`, frames are neither deinterlaced, tone-mapped nor cropped."""

    def __init__(self, aperture: Aperture | None, corrects: bool) -> None:
        self.aperture = aperture
        self.corrects = corrects
        # A frame's own methods share a converter that keeps its threads, and a forked process would wait for them.
        self._reformatter = importlib.import_module("av.video.reformatter").VideoReformatter()

    def show(self, frame: Frame) -> np.ndarray:
        """RGB, upright, and on white where it is transparent."""
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if self.corrects and frame.interlaced_frame:
            frame = _deinterlace(frame)
        has_alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
        is_tone_mapped = self.corrects and needs_tone_mapping(frame.color_trc, frame.color_primaries)
        pixels = self._convert(frame, "rgba" if has_alpha else "rgb24", ACCURATE if is_tone_mapped else QUICK)

        if self.corrects and self.aperture is not None:
            pixels = self.aperture.crop(pixels)
        if is_tone_mapped:
            pixels = tone_map(pixels, frame.color_trc, frame.color_primaries)
        if has_alpha:
            pixels = np.asarray(as_shown(Image.fromarray(pixels)))
        if matrix is None:
            return pixels
        return _turn(pixels, np.frombuffer(matrix, np.int32).reshape(3, 3))

    def _convert(self, frame: Frame, pixel_format: str, flags: int) -> np.ndarray:
        try:
            converted = self._reformatter.reformat(frame, format=pixel_format, interpolation=flags, threads=1)
        except OSError as error:
            raise OSError(
                f"FFmpeg cannot convert its colours, which are {frame.format.name} with the matrix {frame.colorspace} "
                "of H.273. Encode it again as BT.709"
            ) from error
        return np.asarray(converted.to_ndarray())


def _deinterlace(frame: Frame) -> Frame:
    """The earlier field. Given a single frame, yadif keeps the other field's lines wherever they make no comb."""
    graph = importlib.import_module("av.filter").Graph()
    graph.threads = 1
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
        time_base="1/1",
    )
    graph.link_nodes(source, graph.add("yadif"), graph.add("buffersink")).configure()
    graph.push(frame)
    graph.push(None)
    return graph.pull()


def _turn(pixels: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The display matrix shows a stored pixel (x, y) at (a x + c y, b x + d y)."""
    (a, b), (c, d) = matrix[:2, :2].tolist()
    if abs(b) > abs(a):
        pixels = pixels.swapaxes(0, 1)
        horizontal = c
        vertical = b
    else:
        horizontal = a
        vertical = d
    if vertical < 0:
        pixels = pixels[::-1]
    if horizontal < 0:
        pixels = pixels[:, ::-1]
    return pixels
