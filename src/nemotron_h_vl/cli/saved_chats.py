"""The file of `/save` and `--resume`: one line of JSON with the messages, which carry their media."""

import json
from pathlib import Path

from PIL import Image

from nemotron_h_vl.chat.media_decoder import Decoded, MediaDecoder
from nemotron_h_vl.checkpoints.staging import staged
from nemotron_h_vl.cli.chats import decode_media, map_media, read_messages
from nemotron_h_vl.cli.data_urls import embedded_part
from nemotron_h_vl.cli.output import report_warning
from nemotron_h_vl.cli.preflight import read_json_file
from nemotron_h_vl.media.files import MediaFile
from nemotron_h_vl.prompts.messages import Message, Part


def save_chat(path: Path, messages: list[Message]) -> None:
    """The messages' media are `Decoded`."""
    saved = {"messages": map_media(messages, _saved_part)}
    with staged(path, overwrite=True) as new:
        new.write_text(json.dumps(saved) + "\n", encoding="utf-8")


def load_chat(path: Path, decoder: MediaDecoder) -> list[Message]:
    saved = read_json_file(path)
    if not isinstance(saved, dict) or saved.keys() != {"messages"}:
        raise ValueError(f'{path} is not a saved chat, which is {{"messages": [...]}}.')
    try:
        return decode_media(read_messages(saved["messages"], path.parent, decoder.limits), decoder)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def _saved_part(kind: str, decoded: Decoded) -> Part:
    source = decoded.item.source
    if isinstance(source, MediaFile):
        (again,) = decoded.decoder.decode([decoded.item])
        if not again.equals(decoded):
            report_warning(f"{source.name} has changed since it was sent, and is saved as it is now.")
    if isinstance(source, MediaFile | Image.Image):
        return embedded_part(kind, source, decoded.decoder.limits)
    return {"type": kind, "path": str(Path(str(source)).absolute())}  # a folder of frames
