"""The flags of `serve`. Nothing here imports torch, so that --help is quick."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path

from nemotron_h_vl.cli.answer_flags import add_model_flags
from nemotron_h_vl.cli.flag_values import count, count_from_zero
from nemotron_h_vl.server.settings import Settings, is_loopback

API_KEY_VARIABLE = "NEMOTRON_H_VL_API_KEY"
LAST_PORT = 65535


def add_serve_arguments(parser: ArgumentParser) -> None:
    add_model_flags(parser)
    parser.set_defaults(seed=None, response_format=None)  # each request brings its own

    server = parser.add_argument_group("the server")
    server.add_argument("--host", default=Settings.host, help="the address to listen on (default: %(default)s)")
    server.add_argument("--port", type=_port, default=8000, help="0 takes a free one (default: %(default)s)")
    server.add_argument("--served-model-name", metavar="NAME", help="for requests to use (default: that of --model)")
    server.add_argument(
        "--max-new-tokens",
        metavar="N",
        type=count,
        default=Settings.max_new_tokens,
        help="longest reply to a request without max_tokens (default: %(default)s)",
    )
    server.add_argument(
        "--max-queue",
        metavar="N",
        type=count_from_zero,
        default=Settings.max_queue,
        help="requests that may wait; further ones get 429 (default: %(default)s)",
    )
    server.add_argument(
        "--max-cache-bytes",
        metavar="N",
        type=count_from_zero,
        help=f"memory for recent conversations (default: {Settings.max_cache_bytes:,}, or what the model leaves free)",
    )

    access = parser.add_argument_group("access")
    key = access.add_mutually_exclusive_group()
    key.add_argument("--api-key", metavar="KEY", help=f"clients must send it (default: ${API_KEY_VARIABLE})")
    key.add_argument("--no-api-key", action="store_true", help="let anyone use a --host that is not loopback")
    access.add_argument(
        "--allow-host", metavar="NAME", action="append", default=[], help="also accept this Host header; repeatable"
    )
    access.add_argument(
        "--allow-folder",
        metavar="FOLDER",
        type=_folder,
        action="append",
        default=[],
        help="let requests name the files in it; repeatable",
    )
    access.add_argument("--allow-urls", action="store_true", help="let requests name any http or https URL")
    access.add_argument(
        "--max-body-bytes",
        metavar="N",
        type=count,
        default=Settings.max_body_bytes,
        help=f"size of a request (default: {Settings.max_body_bytes:,})",
    )


def check_serve_flags(parser: ArgumentParser, args: Namespace) -> None:
    """Also takes the key from the environment."""
    if args.api_key is None and not args.no_api_key:
        args.api_key = os.environ.get(API_KEY_VARIABLE)
    if args.api_key is not None:
        args.api_key = args.api_key.strip()  # one that was read from a file may have a line's end
        if not args.api_key:
            parser.error(f"the key in --api-key or {API_KEY_VARIABLE} is empty")
    if not is_loopback(args.host) and args.api_key is None and not args.no_api_key:
        parser.error(f"--host {args.host} lets other machines in, so it needs --api-key, or else --no-api-key")


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > LAST_PORT:
        raise ArgumentTypeError(f"must be from 0 to {LAST_PORT}, not {text!r}")
    return int(text)


def _folder(text: str) -> Path:
    """An empty one, as an unset variable gives, would be the working directory."""
    if not text or not Path(text).is_dir():
        raise ArgumentTypeError(f"{text!r} is not a folder")
    return Path(text)
