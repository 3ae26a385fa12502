"""A sharded step, against Ray calls that move the same distinct rows and do nothing with them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import sparsetable as st
from asv_benchmarks.workload import (
    BAG,
    BATCH,
    DRAWS,
    ROWS,
    WIDTHS,
    draw_rows,
    filled,
    random_keys,
    random_rows,
    rng,
)
from scoreboard.contest import REPEATS, Case, contest, race

SHARDS, TARGET = 2, 1 / 1.3


class Bare:
    def hold(self, count: int, width: int) -> None:
        self.rows = random_rows(count, width)

    def pull(self, keys: Any) -> Any:
        return self.rows[: len(keys)]

    def push(self, keys: Any, rows: Any) -> int:
        return len(rows)


class Input(NamedTuple):
    label: str
    draw: str = "uniform"
    batch: int = BATCH
    hot: float = 0  # the share of a batch that is one key
    unseen: bool = False  # the keys are all new
    form: Callable[[Any], Any] = np.asarray  # of the keys that we are given
    strided: bool = False  # the gradient is some columns of a wider array
    mode: str | None = None  # of bags

    def step(self, table: st.EmbeddingTable, grad: Any, keys: Any) -> Any:
        if self.mode is None:
            rows = table.lookup(keys)
            table.update(keys, grad)
        else:
            rows = table.pool(keys.reshape(-1, BAG), mode=self.mode)
            table.update_pooled(keys.reshape(-1, BAG), grad[: len(rows)], mode=self.mode)
        return rows


def against_ray(
    width: int, keys: Any, inputs: Sequence[Input], repeats: int = 8, **settings: Any
) -> Iterator[Case]:
    import ray

    from sparsetable.distributed import ShardedTable

    settings |= {"optimizer": st.optim.SGD(0.01), "seed": 0}
    # The table comes first: it starts Ray on loopback, which Ray by itself would not.
    with ShardedTable(width, shards=SHARDS, **settings) as table:
        actors = [ray.remote(num_cpus=0)(Bare).remote() for _ in range(SHARDS)]
        filled(table, keys)

        def theirs(grad: Any, parts: list[Any]) -> int:
            pairs = list(zip(actors, parts, strict=True))
            ray.get([actor.pull.remote(part) for actor, part in pairs if len(part)])
            return sum(ray.get([a.push.remote(part, grad[: len(part)]) for a, part in pairs]))

        def draw(given: Input) -> tuple[Any, Any]:
            batch = keys[draw_rows(given.draw, len(keys), given.batch)]
            batch = random_keys(given.batch) if given.unseen else batch
            batch[rng.random(given.batch) < given.hot] = keys[0]
            return given.form(batch), st.ops.split_ids(batch, SHARDS)

        for given in inputs:
            ray.get([actor.hold.remote(given.batch, width) for actor in actors])
            wide = random_rows(given.batch, width * (1 + given.strided))[:, :width]
            ours, peer = partial(given.step, table, wide), partial(theirs, wide.copy())
            batch, parts = draw(given)
            local = st.EmbeddingTable(width, **settings)
            local.set(batch, table[batch])
            rounding = 2e-2 * (table.dtype != np.float32)  # which depends on the step's number
            for _ in range(2):
                expected = given.step(local, wide, batch)
                np.testing.assert_allclose(ours(batch), expected, rounding, rounding / 10)
            assert peer(parts) == len(local)
            times = repeats * (1 if given.batch >= BATCH // 4 else 5)
            yield race(given.label, ours, peer, partial(draw, given), given.batch, times)


@contest("step, ShardedTable", "bare Ray calls", TARGET)
def standard() -> Iterator[Case]:
    keys = random_keys(ROWS)
    for width in WIDTHS:
        inputs = [Input(f"width {width}, {draw}", draw) for draw in DRAWS]
        yield from against_ray(width, keys, inputs, REPEATS)


@contest("step, ShardedTable, untuned inputs", "bare Ray calls", TARGET)
def untuned() -> Iterator[Case]:
    keys = np.arange(ROWS // 4)
    inputs = [
        *(Input(f"batch {batch:,}", batch=batch) for batch in (1, 256, 4096, 16 * BATCH)),
        Input("one very hot key", hot=0.9),
        Input("int32 keys", form=lambda keys: keys.astype(np.int32)),
        Input("strided gradient", strided=True),
        *(Input(f"bags, {mode}", mode=mode) for mode in ("mean", "max")),
        Input("new keys", unseen=True),
    ]
    yield from against_ray(16, keys, inputs)
    yield from against_ray(1, keys, [Input("width 1")])
    yield from against_ray(512, keys[: ROWS // 16], [Input("width 512", batch=BATCH // 4)])
    yield from against_ray(100, keys, [Input("width 100, bfloat16")], dtype="bfloat16")
