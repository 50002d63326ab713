import pytest
import stand_in
from sase_fast.kernels import tiles
from sase_fast.kernels.launch import backward, forward, matmul
from sase_fast.kernels.launch.cached_kernel import CachedKernel


@pytest.fixture(autouse=True)
def _a_fresh_h100():
    stand_in.install(90)
    tiles.kernel_options.cache_clear()
    for module in (forward, backward, matmul):
        for cached in filter(lambda value: isinstance(value, CachedKernel), vars(module).values()):
            cached._binaries.clear()
