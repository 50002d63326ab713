import pytest
import torch


@pytest.fixture(autouse=True)
def _in_its_own_folder_on_one_thread(tmp_path, monkeypatch):
    """These models are too small to gain from a second."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
