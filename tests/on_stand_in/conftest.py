import pytest
import stand_in
from sase_fast.kernels import tiles
from sase_fast.kernels.launch import backward, forward, products
from sase_fast.kernels.launch.start import Starter


@pytest.fixture(autouse=True)
def _a_fresh_h100():
    stand_in.install(90)
    tiles.settings.cache_clear()
    for module in (forward, backward, products):
        for starter in filter(lambda value: isinstance(value, Starter), vars(module).values()):
            starter._binaries.clear()
