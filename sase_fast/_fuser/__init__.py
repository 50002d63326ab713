"""The torch.compile backends. They read a graph as ATen operations, and edit Dynamo's nodes."""

from .backend import Pooler, compile_graph, run_graph
from .report import find_poolers

__all__ = ["Pooler", "compile_graph", "find_poolers", "run_graph"]
