"""`nemotron-h-vl serve`: an OpenAI-compatible server, which logs a line for each request to stderr."""

import logging
import signal
import sys
from argparse import Namespace
from importlib.util import find_spec
from typing import Any

from nemotron_h_vl.chat.media_decoder import MediaDecoder
from nemotron_h_vl.checkpoints.memory import free_memory, gigabytes
from nemotron_h_vl.cli.models import ChatModel
from nemotron_h_vl.cli.output import report
from nemotron_h_vl.server.settings import Settings

NEEDED = ("fastapi", "uvicorn")


def run(args: Namespace, options: dict[str, Any]) -> None:
    if not all(map(find_spec, NEEDED)):
        raise ValueError("The server needs the extra 'serve': pip install fastapi uvicorn llguidance")
    from nemotron_h_vl.server.engine import Engine
    from nemotron_h_vl.server.running import Server, listen

    with listen(args.host, args.port) as listener:  # first, since loading may take minutes
        chosen = ChatModel(args)
        MediaDecoder(chosen.processor, options)  # refuses flags that would fail every request
        settings = _settings(args, options, chosen)
        server = Server(Engine(chosen.load(), chosen.processor, settings), listener)

        logger = logging.getLogger("nemotron_h_vl.server")
        logger.setLevel(logging.INFO)
        logger.propagate = False
        logger.addHandler(logging.StreamHandler())
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        caches = gigabytes(settings.max_cache_bytes)
        report(f"Serving {settings.model_name} at {server.url}, with {caches} for caches. Ctrl-C stops it.")
        server.run()


def _settings(args: Namespace, options: dict[str, Any], chosen: ChatModel) -> Settings:
    """Before the weights take their share of the free memory."""
    checkpoint = chosen.checkpoint
    max_cache_bytes = args.max_cache_bytes
    if max_cache_bytes is None:
        spare = free_memory(checkpoint.device).size - checkpoint.footprint(checkpoint.device).total
        max_cache_bytes = min(Settings.max_cache_bytes, max(spare, 0))
    return Settings(
        model_name=args.served_model_name or args.model or checkpoint.name,
        model_root=chosen.full_name,
        host=args.host,
        api_key=args.api_key,
        allowed_hosts=args.allow_host,
        allowed_folders=args.allow_folder,
        allow_urls=args.allow_urls,
        max_body_bytes=args.max_body_bytes,
        max_queue=args.max_queue,
        max_cache_bytes=max_cache_bytes,
        max_new_tokens=args.max_new_tokens,
        processor_options=options,
        video_pruning_rate=args.video_pruning_rate,
    )
