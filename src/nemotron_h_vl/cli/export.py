"""`nemotron-h-vl export`: a checkpoint, or one with an adapter -> a folder that transformers and vLLM both load."""

from argparse import Namespace

from nemotron_h_vl.checkpoints.adapters import Adapter
from nemotron_h_vl.checkpoints.export import export_checkpoint
from nemotron_h_vl.checkpoints.loading import open_checkpoint
from nemotron_h_vl.cli.arguments import Options
from nemotron_h_vl.cli.output import report


def run(args: Namespace, options: Options) -> None:
    destination = args.destination.expanduser()
    source = open_checkpoint(args.source, "SOURCE")
    adapter = Adapter(args.adapter) if args.adapter else None
    export_checkpoint(source, destination, adapter=adapter, for_vllm=args.for_vllm, overwrite=args.overwrite)
    report(f"Wrote {destination}")
