"""A sharded step, against Ray calls that move the same distinct rows and do nothing with them."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import sparsetable as st
from asv_benchmarks.workload import (
    BATCH,
    DRAWS,
    ROWS,
    WIDTHS,
    draw_rows,
    filled,
    random_keys,
    random_rows,
)
from scoreboard.contest import Case, contest, race

SHARDS = 2


class Bare:
    def __init__(self, width: int) -> None:
        self.rows = random_rows(BATCH, width)

    def pull(self, keys: Any) -> Any:
        return self.rows[: len(keys)]

    def push(self, keys: Any, rows: Any) -> int:
        return len(rows)


def step(table: st.EmbeddingTable, grad: Any, keys: Any) -> Any:
    rows = table.lookup(keys)
    table.update(keys, grad)
    return rows


@contest("step, ShardedTable", "bare Ray calls", 1 / 1.3)
def sharded() -> Iterator[Case]:
    import ray

    from sparsetable.distributed import ShardedTable

    keys = random_keys(ROWS)
    for width in WIDTHS:
        settings = {"optimizer": st.optim.SGD(0.01), "seed": 0}
        # The table comes first: it starts Ray on loopback, which Ray by itself would not.
        with ShardedTable(width, shards=SHARDS, **settings) as table:
            actors = [ray.remote(num_cpus=0)(Bare).remote(width) for _ in range(SHARDS)]
            grad, local = random_rows(BATCH, width), st.EmbeddingTable(width, **settings)
            ours = partial(step, filled(table, keys), grad)

            def theirs(parts: list[Any]) -> int:
                pairs = list(zip(actors, parts, strict=True))
                ray.get([actor.pull.remote(part) for actor, part in pairs])
                return sum(ray.get([a.push.remote(part, grad[: len(part)]) for a, part in pairs]))

            def inputs(draw: str) -> tuple[Any, Any]:
                batch = keys[draw_rows(draw)]
                return batch, st.ops.split_ids(batch, SHARDS)

            batch, parts = inputs("zipf")
            for _ in range(2):
                np.testing.assert_array_equal(ours(batch), step(local, grad, batch))
            assert theirs(parts) == len(local)
            for draw in DRAWS:
                yield race(f"width {width}, {draw}", ours, theirs, partial(inputs, draw), BATCH)
