"""How often a call makes the host wait for the GPU."""

import numpy as np

import sparsetable as st
from tests.gpu.probes import count_waits


def test_lookup_and_pool_do_not_wait_for_the_gpu(gpu):
    table, host = st.EmbeddingTable(8, device=gpu.name, padding_key=0), np.arange(100)
    table.insert(np.arange(50))

    def read():
        for keys in host, gpu.put(host), gpu.put(host.astype(np.int32)):
            table.lookup(keys, out=table[keys])
            table.index(keys), table.has_key(keys)
            table.pool(keys.reshape(10, 10), mode="max")
            table.pool(keys, [0, 30, 100], mode="mean", weights=gpu.put(np.ones(100)))

    read()
    assert count_waits(gpu, read) == 0
    assert count_waits(gpu, lambda: table.lookup(host[:50], missing="error")) > 0
