"""Structured self-attention pooling (Lin et al. 2017), fused for CPUs and GPUs."""

from ._functional import attention_pool
from ._module import StructuredSelfAttention

__version__ = "0.1.0"
__all__ = ["StructuredSelfAttention", "attention_pool"]
