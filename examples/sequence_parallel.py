"""Trains on one long sequence whose tokens are spread over the ranks.

torchrun --standalone --nproc-per-node 2 examples/sequence_parallel.py
"""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from sase_fast import StructuredSelfAttention
from sase_fast.distributed import sequence_parallel_pool


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.pool, self.head = StructuredSelfAttention(64, 32, 4, bias=True), nn.Linear(4 * 64, 1)

    def forward(self, my_tokens):
        return self.head(sequence_parallel_pool(self.pool, my_tokens).flatten())


dist.init_process_group("gloo", timeout=timedelta(seconds=60))
model = nn.parallel.DistributedDataParallel(Model())  # copies rank 0's weights to the others
optimiser = torch.optim.SGD(model.parameters(), 0.1)
my_tokens = torch.randn(10_000 * (1 + dist.get_rank()), 64)
for step in range(5):
    optimiser.zero_grad()
    loss = (model(my_tokens) - 1).square().sum()
    loss.backward()
    optimiser.step()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
