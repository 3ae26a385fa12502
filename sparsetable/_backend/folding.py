"""A full snapshot and its deltas as one snapshot, with only the deltas' keys in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from sparsetable._backend.snapshot import Section, Snapshot
from sparsetable._store import CPU
from sparsetable._store.base import Array, Chunk, Layout


def folded(snapshots: Sequence[Snapshot]) -> Snapshot:
    """Their sections must be on the host, and are read more than once."""
    sections = {n: _folded([s.sections[n] for s in snapshots]) for n in snapshots[0].sections}
    return replace(snapshots[-1], sections=sections, is_delta=False)


def _folded(sections: Sequence[Section]) -> Section:
    if len(sections) == 1:
        return sections[0]
    # For each key of a delta, the last one that writes it, or -1 if it is then erased.
    newest = CPU.new_store(Layout((1,), np.dtype(np.int32)))

    def note(keys: Array, number: int) -> None:
        newest.run(newest.plan_write(keys, np.full((len(keys), 1), number, np.int32)))

    for number, delta in enumerate(sections[1:], 1):
        note(delta.erased(), -1)
        for chunk in delta.chunks(["keys"]):
            note(chunk["keys"], number)

    def chunks(names: Sequence[str]) -> Iterator[Chunk]:
        for number, section in enumerate(sections):
            for chunk in section.chunks(list(dict.fromkeys(["keys", *names]))):
                kept = np.flatnonzero(newest.read(chunk["keys"], "zeros") == number)
                if len(kept):
                    yield {name: chunk[name].take(kept, 0) for name in names}

    return Section(sections[0].columns, sum(len(c["keys"]) for c in chunks(["keys"])), chunks)
