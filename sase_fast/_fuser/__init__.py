"""The torch.compile backend. It reads a graph as ATen operations, and edits Dynamo's nodes."""

from .backend import Pooler, compile_graph, find_poolers

__all__ = ["Pooler", "compile_graph", "find_poolers"]
