from types import SimpleNamespace

import pytest

from sparsetable._store import get_device
from tests.gpu.devices import GPUS, has_gpu, open_gpu


def _opened(kind):
    name, xp = open_gpu(kind)
    device = get_device(name)
    return SimpleNamespace(name=name, number=device.number, xp=xp, put=device.asarray)


@pytest.fixture(params=GPUS)
def gpu(request):
    """`name`, `number`, the array library `xp`, and `put`, which copies an array there."""
    return _opened(request.param)


@pytest.fixture
def emulated():
    """For what only the emulator can observe."""
    gpu = _opened("emulated")
    return SimpleNamespace(**vars(gpu), machine=gpu.xp.MACHINE)


@pytest.fixture
def torch_stream(gpu, monkeypatch):
    """Torch uses the GPU, on a side stream. This is that stream, as CuPy sees it."""
    torch = pytest.importorskip("torch")
    if has_gpu():
        if not torch.cuda.is_available():
            pytest.skip("needs torch with a GPU")
        with gpu.xp.cuda.Device(gpu.number), torch.cuda.stream(side := torch.cuda.Stream(gpu.name)):
            yield gpu.xp.cuda.Stream.from_external(side)
        return
    stream = gpu.xp.cuda.Stream()
    # As in torch 2.9, it has no __cuda_stream__.
    side = SimpleNamespace(cuda_stream=stream.ptr)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: side)
    # Only sparsetable is told, since torch would go on to ask the GPU for more.
    monkeypatch.setattr("sparsetable._store.interop._torch_on_gpus", lambda: torch)
    yield stream


@pytest.fixture
def small_pages(monkeypatch):
    """Call it once the GPU is open, so that a small table has many pages."""
    return lambda nbytes: monkeypatch.setattr("sparsetable._store.cuda.pages.PAGE_BYTES", nbytes)
