"""An LSTM's PackedSequence as a padded batch."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def unpack(packed: PackedSequence) -> tuple[Tensor, Tensor]:
    """Tokens [B, n, d] and their mask, in the caller's order.

    One gather. The backward of pad_packed_sequence copies the whole batch once per distinct length.
    """
    data, sizes = packed.data, packed.batch_sizes
    if data.dim() != 2:
        raise ValueError(f"a PackedSequence holds {list(data.shape)}, expected [tokens, d]")
    ranks = packed.unsorted_indices
    if ranks is None:
        ranks = torch.arange(int(sizes[0]), device=data.device)
    sizes = sizes.to(data.device, non_blocking=True)
    mask = ranks[:, None] < sizes
    # Padding repeats some real token, which the mask then hides.
    rows = (sizes.cumsum(0) - sizes + ranks[:, None]).clamp(max=data.shape[0] - 1)
    return data.index_select(0, rows.flatten()).unflatten(0, rows.shape), mask
