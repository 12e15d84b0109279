"""Open a video file with PyAV, and decode its packets past any that are damaged."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.media.video_packets import Container, Frame, Packet, Stream

# Self-contained formats. FFmpeg would also play a text file, or a playlist that names other files and URLs.
CONTAINERS = "mov,matroska,gif,avi,mpegts,mpeg,mpegvideo,flv,ogg,asf,mxf,ivf,nut,dv,yuv4mpegpipe,h264,hevc,m4v"
# WebM stores transparency beside each packet, and FFmpeg's own decoders leave it out.
DECODERS_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
UNALIGNED_FLAG = 1  # without it, a decoder crops less on the left than the stream asks for


class UnknownFormatError(OSError):
    """FFmpeg cannot open the file at all."""


@contextmanager
def open_container(file: MediaFile, kind: str, formats: str) -> Iterator[Container]:
    """`kind` is what errors call the file."""
    with file.reading(kind), file.open() as source:
        try:
            av = importlib.import_module("av")
        except ImportError:
            raise OSError(f"{kind} files need PyAV: pip install av") from None
        try:
            container = av.open(source, container_options={"format_whitelist": formats}, metadata_errors="replace")
        except (av.FFmpegError, OSError) as error:
            raise UnknownFormatError(f"it is cut off, or not a {kind} in a known format") from error
        with container:
            yield container


@contextmanager
def open_video(file: MediaFile) -> Iterator[tuple[Container, Stream]]:
    with open_container(file, "video", CONTAINERS) as container:
        stream = moving_picture(container)
        if stream is None:
            raise OSError("it has no video track that FFmpeg decodes")
        yield container, stream


def moving_picture(container: Container) -> Stream | None:
    """The one that FFmpeg's player takes: a default track before others, and a moving picture before a still."""
    best = container.streams.best("video")
    for stream in (best, *container.streams.video):
        # The cover of an audio file is a video stream too.
        if stream is not None and stream.codec_context and not stream.disposition & stream.disposition.attached_pic:
            return stream
    return None


class Decoder:
    """For one pass over a stream. `has_failed` says whether it has skipped a packet.

    Decoding several frames at once is faster, but then a damaged packet can take sound frames with it.
    """

    def __init__(self, stream: Stream, several_at_once: bool, with_alpha: bool) -> None:
        self._av = importlib.import_module("av")
        self._context = stream.codec_context
        has_alpha = {name.lower(): value for name, value in stream.metadata.items()}.get("alpha_mode") == "1"
        name = DECODERS_WITH_ALPHA.get(self._context.name)
        if with_alpha and has_alpha and name in self._av.codecs_available:
            self._context = self._av.CodecContext.create(name, "r")
        self._context.thread_type = "AUTO" if several_at_once else "SLICE"
        self._context.flags |= UNALIGNED_FLAG
        self.has_failed = False

    def decode(self, packet: Packet | None) -> list[Frame]:
        """With None, the frames that it was holding back."""
        try:
            frames: list[Frame] = self._context.decode(packet)
        except self._av.FFmpegError:  # "out of memory" too, which a damaged size causes
            self.has_failed = True
            return []
        return frames

    def restart(self) -> None:
        self._context.flush_buffers()
