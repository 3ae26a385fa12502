from types import SimpleNamespace

import pytest

from sparsetable._store import get_device
from tests.gpu.devices import GPUS, open_gpu


@pytest.fixture(params=GPUS)
def gpu(request):
    """`name`, the array library `xp`, and `put`, which copies an array there."""
    name, xp = open_gpu(request.param)
    return SimpleNamespace(name=name, xp=xp, put=get_device(name).asarray)


@pytest.fixture
def emulated():
    """For what only the emulator can observe."""
    name, xp = open_gpu("emulated")
    return SimpleNamespace(name=name, xp=xp, put=get_device(name).asarray, machine=xp.MACHINE)


@pytest.fixture
def small_pages(monkeypatch):
    """Call it once the GPU is open, so that a small table has many pages."""
    return lambda nbytes: monkeypatch.setattr("sparsetable._store.cuda.pages.PAGE_BYTES", nbytes)
