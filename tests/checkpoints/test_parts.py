"""Several tables write one checkpoint, and any number read it."""

import pickle

import numpy as np
import pytest

import sparsetable as st
from sparsetable import _checkpoint as checkpoint
from tests.checkpoints.common import everything, listed, names, trained


def shipped(value):
    return pickle.loads(pickle.dumps(value))


def load_parts(path, count, lineage):
    def read(manifest):
        tables = [checkpoint.configured(st.EmbeddingTable, manifest) for _ in range(count)]
        for n, table in enumerate(tables):
            checkpoint.read_into(table, shipped(manifest), lambda keys, n=n: keys % count == n)
        lineage.origins.add(manifest.id)
        return tables

    return checkpoint.with_newest(path, read)


def save_parts(tables, path, lineage, settings, **options):
    with checkpoint.Saving(path, lineage, **options) as saving:
        order = shipped(saving.order)
        if not all(checkpoint.can_follow(table, order) for table in tables):
            order = order.in_full()
        parts = [checkpoint.write_part(t, order, n, notes={"n": n}) for n, t in enumerate(tables)]
        saving.commit(order, settings, None, shipped(parts))
    for table in tables:
        checkpoint.settle(table, order)


@pytest.mark.parametrize("incremental", [False, True])
def test_parts_and_whole_tables_continue_each_others_checkpoints(tmp_path, incremental):
    whole = trained(30, admit_after=2)
    whole.save(tmp_path)
    for count in 2, 1, 3:
        lineage, keys = checkpoint.Lineage(), np.arange(-6, 6) * count + np.arange(12) % 3
        tables, gone = load_parts(tmp_path, count, lineage), whole.keys()[:4]
        assert sum(map(len, tables)) == len(whole)
        shares = [(table, keys[keys % count == n]) for n, table in enumerate(tables)]
        for table, own in [*shares, (whole, keys)]:
            table.erase(gone)
            table.update(own, np.ones((len(own), 4), np.float32))
        save_parts(tables, tmp_path, lineage, whole._settings(), incremental=incremental)
        assert everything(st.load(tmp_path)) == everything(whole)
    info = st.io.verify(tmp_path)
    assert (info["rows"], info["shards"], info["deltas"]) == (len(whole), 3, 3 * incremental)
    notes = checkpoint.with_newest(tmp_path, lambda m: [p.notes for p in m.saves[-1].parts])
    assert notes == [{"n": 0}, {"n": 1}, {"n": 2}]
    with pytest.raises(st.CheckpointError, match="sparsetable compact"):
        st.load(tmp_path, mmap=True)
    st.io.compact(tmp_path)
    assert everything(st.load(tmp_path, mmap=True)) == everything(whole)


def test_parts_that_were_never_committed_leave_no_file_and_lose_no_change(tmp_path):
    whole, lineage = trained(), checkpoint.Lineage()
    whole.save(tmp_path)
    tables = load_parts(tmp_path, 2, lineage)
    for table in *tables, whole:
        table.erase(whole.keys()[:6])
    with checkpoint.Saving(tmp_path, lineage, incremental=True) as saving:
        checkpoint.write_part(tables[0], saving.order, 0)
    assert names(tmp_path) == listed(tmp_path)
    save_parts(tables, tmp_path, lineage, whole._settings(), incremental=True)
    assert st.io.info(tmp_path)["deltas"] == 1
    assert everything(st.load(tmp_path)) == everything(whole)
