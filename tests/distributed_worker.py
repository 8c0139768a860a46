"""One rank of test_distributed.py. It saves what it finds in the folder that it is given."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from attention_support import causal
from random_programs import affine
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention.flex_attention import create_block_mask

import subgraph_lower

WIDTH, LENGTH, STEPS = 16, 24, 3


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = torch.nn.Parameter(torch.zeros(20_000, WIDTH))  # Fills a DDP bucket.
        self.gates = torch.nn.Linear(WIDTH, 2 * WIDTH)
        self.qkv = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.slope = torch.nn.Parameter(torch.rand(2))
        self.mask = create_block_mask(causal, None, None, LENGTH, LENGTH, "cpu")

    def forward(self, x):
        gate, value = self.gates(x + self.positions[:LENGTH]).chunk(2, -1)
        x = x + subgraph_lower.associative_scan(affine, (gate.sigmoid(), value), 1)[1]
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        slope = self.slope
        decay = lambda score, b, h, i, j: score + slope[h] * (j - i)
        mixed = subgraph_lower.flex_attention(q, k, v, decay, self.mask)
        return x + mixed.transpose(1, 2).flatten(2)


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(Block(), Block())


def train(model, run, rank=0, ranks=1):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    batches = torch.randn(STEPS, 4, LENGTH, WIDTH, generator=torch.Generator().manual_seed(1))
    for batch in batches:
        x = batch.chunk(ranks)[rank].clone()
        optimizer.zero_grad()
        (run(x) - x.roll(1, 1)).square().mean().backward()
        optimizer.step()
    whole = lambda weight: weight.full_tensor() if hasattr(weight, "full_tensor") else weight
    return [whole(weight).detach() for weight in model.parameters()]


def under_ddp(rank, ranks):
    """Dynamo cuts the graph at each full bucket, and compiles the pieces one by one."""
    model = new_model()
    wrapped = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    return train(model, torch.compile(wrapped, backend="subgraph_lower"), rank, ranks)


def under_fsdp2(rank, ranks):
    model, mesh = new_model(), init_device_mesh("cpu", (ranks,))
    for block in model:
        block.compile(backend="subgraph_lower")
        fully_shard(block, mesh=mesh)
    return train(model, fully_shard(model, mesh=mesh), rank, ranks)


def with_collectives(rank, ranks):
    """Each rank fuses other work between them, and uses their results in another order."""

    def exchange(x):
        first = collectives.all_reduce(x * 2, "sum", dist.group.WORLD)
        other = (x + 1).abs().sum(0).expand_as(x) if rank else x - 1
        second = collectives.all_reduce(other.contiguous(), "sum", dist.group.WORLD)
        third = collectives.all_gather_tensor(x * 3, 0, dist.group.WORLD)
        if rank:
            return (third + 1, second - 1, first * 2)[::-1]
        return first * 2, second - 1, third + 1

    x = torch.arange(300 * 512.0).view(300, 512) % 7 + rank
    function = torch.compile(exchange, backend="subgraph_lower", fullgraph=True)
    return {"got": [function(x) for _ in range(3)], "want": [exchange(x)] * 3}


def main():
    dist.init_process_group("gloo")
    rank, found = dist.get_rank(), {}
    for part in (under_ddp, under_fsdp2, with_collectives):
        torch.compiler.reset()
        subgraph_lower.counters.reset()
        found[part.__name__] = part(rank, dist.get_world_size()), subgraph_lower.counters.snapshot()
    torch.save(found, Path(sys.argv[1], f"{rank}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
