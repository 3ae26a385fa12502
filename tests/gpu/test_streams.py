"""The order of a table's work among streams, CuPy's and torch's."""

import numpy as np
import pytest
import torch

import sparsetable as st
from sparsetable._store import get_device
from sparsetable._store.base import Gradient
from sparsetable.torch._bridge import active
from tests.gpu.probes import hold, is_held, tensor_on


@pytest.fixture
def table(gpu):
    """Its kernels are loaded, which on a card waits for every stream."""
    with gpu.xp.cuda.Device(gpu.number):
        table = st.EmbeddingTable(2, optimizer=st.optim.SGD(1), device=gpu.name, capacity=9)
        table[[1, 2]] = 0
        table.update([1, 2], table.lookup([1, 2]))
        yield table


def test_streams_wait_for_each_other_only_where_they_must(gpu, table, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)  # or all wait for its stream
    writer, reader, other = (gpu.xp.cuda.Stream(non_blocking=True) for _ in range(3))
    backend, keys, ones = table._backend, gpu.put([1, 2]), gpu.put(np.ones((2, 2), np.float32))
    gpu.xp.cuda.get_current_stream().synchronize()
    with writer:
        step = backend.prepare(Gradient(keys, ones))
        hold(gpu, writer)
        backend.commit(step)
    with reader:
        rows = table.lookup(keys)
        assert is_held(reader)
        assert rows.tolist() == [[-1, -1]] * 2
        hold(gpu, reader)
        rows = table.lookup(keys)
    with other:
        assert table.lookup(keys).tolist() == [[-1, -1]] * 2
    assert is_held(reader)
    with writer:
        table.update(keys, ones)
    assert not is_held(reader)
    assert rows.tolist() == [[-1, -1]] * 2


def test_work_is_ordered_with_torchs_stream(gpu, table, torch_stream):
    with gpu.xp.cuda.Stream(non_blocking=True) as ours:
        keys = gpu.put([1])
        for first, second in (torch_stream, ours), (ours, torch_stream):
            hold(gpu, first)
            table.lookup(keys)
            assert is_held(second)
            second.synchronize()
        hold(gpu, torch_stream)
        with active(get_device(gpu.name)):
            assert gpu.xp.cuda.get_current_stream().ptr == torch_stream.ptr
            table.lookup(keys)
        assert not is_held(ours)


@pytest.mark.usefixtures("torch_stream")
def test_a_layers_call_leaves_the_user_on_the_stream_that_they_chose(gpu, table):
    before, chosen = gpu.xp.cuda.get_current_stream(), gpu.xp.cuda.Stream().use()
    try:
        with active(get_device(gpu.name)):
            table.lookup([1])
        assert gpu.xp.cuda.get_current_stream() is chosen
    finally:
        before.use()


def test_tensors_are_taken_on_the_per_thread_default_stream(gpu, table, torch_stream):
    keys, out = tensor_on(gpu, torch.tensor([2, 1])), tensor_on(gpu, torch.ones(2, 2))
    with gpu.xp.cuda.Stream.ptds as ours:
        hold(gpu, torch_stream)
        assert table.lookup(keys, out=out) is out
        assert is_held(ours)
    assert out.tolist() == [[0, 0]] * 2
