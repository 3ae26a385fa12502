"""What the tests of shards share."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import ray

import sparsetable as st
from sparsetable._shards.calls import Round

# A row counts the gradients of -1 that reached it.
COUNTING = {"optimizer": st.optim.SGD(1), "init": st.init.Constant(0), "seed": 0}
ADAM = {"optimizer": st.optim.Adam(0.01), "seed": 0}
KEYS = np.arange(-20, 20)


def count(table, keys=KEYS):
    table.update(keys, np.full((len(keys), *table.row_shape), -1))


def together(*jobs):
    """Run each job in a thread. Returns what each returned or raised."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        futures = [pool.submit(job) for job in jobs]
    return [future.exception() or future.result() for future in futures]


def handles(table, trainers, **options):
    return [type(table).connect(table.name, trainer_id=i, **options) for i in range(trainers)]


def keys_of(table, shard):
    return KEYS[table._backend.routing.owners(KEYS) == shard]


def on_shard(table, shard, function):
    """Call function(the actor's object) in a shard's process."""
    return ray.get(table._actors.handles[shard].__ray_call__.remote(function))


def intercept(monkeypatch, meddle):
    """Have meddle(method, shard, send) stand in for sending each call."""
    send = Round._send

    def intercepted(self, shard):
        return meddle(self._method, shard, lambda: send(self, shard))

    monkeypatch.setattr(Round, "_send", intercepted)


def record_calls(monkeypatch):
    """A list that gets (method, arguments) for each call to a shard."""
    calls, send = [], Round._send

    def recorded(self, shard):
        calls.append((self._method, self._arguments[shard]))
        return send(self, shard)

    monkeypatch.setattr(Round, "_send", recorded)
    return calls
