"""Several tables write one checkpoint, and any number read it."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import sparsetable as st
from sparsetable._backend.config import to_settings
from sparsetable._backend.snapshot import Snapshot
from sparsetable._checkpoint.folder import Folder
from sparsetable._checkpoint.manifest import read_manifest
from sparsetable._checkpoint.reading import Files
from sparsetable._checkpoint.saving import Lineage, Saving
from sparsetable._checkpoint.writing import write_part
from tests.checkpoints.common import everything, listed, names, trained


def shipped(value):
    return pickle.loads(pickle.dumps(value))


def load_parts(path, count, lineage):
    def part(manifest, n):
        table = st.EmbeddingTable(4)
        with Files(shipped(manifest), manifest.saves, "loading") as files:
            own = [each.where(lambda keys: keys % count == n) for each in files.snapshots()]
            tallies = {name: 0 if n else sum for name, sum in own[0].counters.tallies().items()}
            empty = Snapshot(own[0].config, own[0].counters._replace(**tallies), {})
            table._backend.restore(empty, *own, replace(empty, is_delta=True))
        table._backend.mark(manifest.id)
        return table

    manifest = read_manifest(Folder.at(path))
    lineage.origins.add(manifest.id)
    return [part(manifest, n) for n in range(count)]


def save_parts(tables, path, lineage, **options):
    with Saving(Folder.at(path), lineage, **options) as saving:
        order = shipped(saving.order)
        snapshots = [table._backend.snapshot(order.since) for table in tables]
        parts = [
            write_part(snapshot, order, n, notes={"n": n}, index=False)
            for n, snapshot in enumerate(snapshots)
        ]
        whole = Snapshot.concatenate(snapshots)
        settings = to_settings(whole.config, whole.counters)
        saving.commit(settings, None, shipped(parts), whole.is_delta)


@pytest.mark.parametrize("incremental", [False, True])
def test_parts_and_whole_tables_continue_each_others_checkpoints(tmp_path, incremental):
    whole = trained(30, admit_after=2)
    whole.save(tmp_path)
    for count in 2, 1, 3:
        lineage, keys = Lineage(), np.arange(-6, 6) * count + np.arange(12) % 3
        tables, gone = load_parts(tmp_path, count, lineage), whole.keys()[:4]
        assert sum(map(len, tables)) == len(whole)
        shares = [(table, keys[keys % count == n]) for n, table in enumerate(tables)]
        for table, own in [*shares, (whole, keys)]:
            table.erase(gone)
            table.update(own, np.ones((len(own), 4), np.float32))
        save_parts(tables, tmp_path, lineage, incremental=incremental)
        assert everything(st.load(tmp_path)) == everything(whole)
    info = st.io.verify(tmp_path)
    assert (info["rows"], info["shards"], info["deltas"]) == (len(whole), 3, 3 * incremental)
    notes = [part.notes for part in read_manifest(Folder.at(tmp_path)).saves[-1].parts]
    assert notes == [{"n": 0}, {"n": 1}, {"n": 2}]
    with pytest.raises(st.CheckpointError, match="sparsetable compact"):
        st.load(tmp_path, mmap=True)
    st.io.compact(tmp_path)
    assert everything(st.load(tmp_path, mmap=True)) == everything(whole)


def test_parts_that_were_never_committed_leave_no_file_and_lose_no_change(tmp_path):
    whole, lineage = trained(), Lineage()
    whole.save(tmp_path)
    tables = load_parts(tmp_path, 2, lineage)
    for table in *tables, whole:
        table.erase(whole.keys()[:6])
    with Saving(Folder.at(tmp_path), lineage, incremental=True) as saving:
        write_part(tables[0]._backend.snapshot(saving.order.since), saving.order)
    assert names(tmp_path) == listed(tmp_path)
    save_parts(tables, tmp_path, lineage, incremental=True)
    assert st.io.info(tmp_path)["deltas"] == 1
    assert everything(st.load(tmp_path)) == everything(whole)
