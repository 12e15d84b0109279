"""What reads the pages for `parse`: a model on this machine, or a server."""

from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

from nemotron_h_vl.checkpoints.loading import ParseCheckpoint
from nemotron_h_vl.cli.arguments import given
from nemotron_h_vl.cli.parse_flags import DEFAULT_PARSE_MODEL, READING_FLAGS, SERVER_FLAGS
from nemotron_h_vl.cli.parse_store import Store
from nemotron_h_vl.client.retries import ServerDownError
from nemotron_h_vl.documents.parsers import ModelParser, Parser, ServerParser
from nemotron_h_vl.parse.processing_nemotron_parse import NemotronParseProcessor


class LocalModel(NamedTuple):
    checkpoint: ParseCheckpoint
    processor: NemotronParseProcessor


class Backend(NamedTuple):
    identity: object  # whatever decides the output, as JSON values: saved pages count only under the same
    make_parser: Callable[[], Parser]  # called only if some page needs it


def server_backend(args: Namespace, store: Store) -> Backend:
    """Pages that a server has read can be written out after it is gone."""
    address = [args.server, args.served_model_name]
    try:
        parser, model = _connect(args)
    except ServerDownError as error:
        failure = error
        model = store.recall_server(address)
        if model is None:
            raise

        def refuse() -> Parser:
            raise failure

        return Backend([model, *_settings(args)], refuse)
    store.note_server(address, model)
    return Backend([model, *_settings(args)], lambda: parser)


def open_local_model(args: Namespace) -> LocalModel:
    checkpoint = ParseCheckpoint(args.model or DEFAULT_PARSE_MODEL, args.revision, args.device, args.dtype)
    return LocalModel(checkpoint, checkpoint.load_processor())


def local_backend(local: LocalModel, args: Namespace) -> Backend:
    checkpoint = local.checkpoint

    def make_parser() -> Parser:
        checkpoint.check_memory()
        options = given(args, *READING_FLAGS, "break_loops", "batch_size")
        model = checkpoint.load_model()
        return ModelParser(model, local.processor, use_mtp=args.mtp, use_pdf_text=args.pdf_text, **options)

    model = [str(checkpoint.folder.resolve()), _file_stamps(checkpoint), args.dtype]
    return Backend([model, *_settings(args)], make_parser)


def _connect(args: Namespace) -> tuple[ServerParser, object]:
    parser = ServerParser(args.server, **given(args, *SERVER_FLAGS, *READING_FLAGS))
    client = parser._client
    served = client.models()
    if client.model not in served:
        raise ValueError(f"{client.url} serves {list(served)}, and not {client.model!r}. Change --served-model-name.")
    return parser, [client.url, client.model, served[client.model]]


def _settings(args: Namespace) -> list[object]:
    """Those that change the first reading of a page. Speculative decoding does not."""
    return [args.max_new_tokens, bool(args.break_loops), args.stop_loops is not False]


def _file_stamps(checkpoint: ParseCheckpoint) -> list[tuple[str, int, int]]:
    """A download's folder is named after its commit, and gains files as they are needed. Any other may be rewritten."""
    if checkpoint.source.is_download:
        return []
    stamps = []
    for file in sorted(checkpoint.folder.iterdir()):
        if file.suffix in (".json", ".safetensors"):
            status = file.stat()
            stamps.append((file.name, status.st_size, status.st_mtime_ns))
    return stamps
