"""Train with DDP and FSDP2 on two CPU processes, and print how far the results are from one process's.

python two_processes.py CHECKPOINT
"""

import datetime
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from support import chat_rows, checkpoints
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoProcessor

import nemotron_h_vl
from nemotron_h_vl.layers import stack

# For each step, the rows of each process. Row 0 is only text, 1 has images, 2 a video, and 3 both.
STEPS = [([1, 3], [0]), ([0], [2]), ([0], [0])]
CASES = [("DDP", False), ("DDP", True), ("FSDP2", False), ("FSDP2", True)]


def make_model(with_adapters):
    torch.manual_seed(0)
    model = checkpoints.make_model().train()
    if not with_adapters:
        return model
    model.gradient_checkpointing_enable()
    return get_peft_model(model, LoraConfig(target_modules=nemotron_h_vl.LORA_TARGETS, init_lora_weights=False))


def shard(model):
    """As accelerate does: every block, the embeddings, the head and the rest."""
    mesh = init_device_mesh("cpu", (2,))
    blocks = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    for module in (*blocks, model.get_input_embeddings(), model.get_output_embeddings(), model):
        fully_shard(module, mesh=mesh)
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return model


def train(model, collate, rank):
    """The losses, the last of them from an evaluation, and the weights. Without a rank, on the rows of both."""
    rows, losses = chat_rows(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for index, step in enumerate([*STEPS, STEPS[0]]):
        whole = collate([rows[number] for own in step for number in own])
        batch = whole if rank is None else collate([rows[number] for number in step[rank]])
        with torch.set_grad_enabled(is_training := index < len(STEPS)):
            loss = model.train(is_training)(**batch, num_items_in_batch=(whole["labels"] != -100).sum()).loss
        losses.append(loss.detach().clone())
        if rank is not None:
            dist.all_reduce(losses[-1])
        if is_training:
            (loss * (1 if rank is None else 2)).backward()  # the processes' gradients are averaged
            optimizer.step()
            optimizer.zero_grad()
    weights = [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]
    return torch.stack(losses), torch.cat([each.detach().flatten() for each in weights])


def work(rank, checkpoint):
    nemotron_h_vl.register()
    # So small that, left alone, the processes would call the layers different numbers of times.
    nemotron_h_vl.NemotronH_Nano_VL_V2.tiles_per_call = 2
    stack.TOKENS_PER_SLICE = 128
    collate = nemotron_h_vl.ChatCollator(AutoProcessor.from_pretrained(checkpoint), video_pruning_rate=0.5)
    alone = {with_adapters: train(make_model(with_adapters), collate, None) for with_adapters in (False, True)}
    store, patience = Path("store").resolve().as_uri(), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, patience, world_size=2, rank=rank)
    differences = {}
    for kind, with_adapters in CASES:
        wrap = shard if kind == "FSDP2" else torch.nn.parallel.DistributedDataParallel
        pairs = zip(train(wrap(make_model(with_adapters)), collate, rank), alone[with_adapters], strict=True)
        differences[kind + " with LoRA" * with_adapters] = [(got - want).abs().max().item() for got, want in pairs]
    dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(differences))


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (sys.argv[1],), nprocs=2)
