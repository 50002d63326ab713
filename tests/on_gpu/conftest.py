import warnings

import pytest
import torch

from sase_fast._ops.pool.launchers import self_check


@pytest.fixture
def cuda(monkeypatch):
    """The device, with cuDNN in full float32. It is an error to fall back to plain PyTorch."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "sase.fast|RNN module weights")
        yield torch.device("cuda")
    assert not self_check.failures
