"""Whatever the disk or the process does, the table is whole or says that it is not."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

import sparsetable as st
from sparsetable._store.spill import media
from tests.checkpoints.common import everything
from tests.helpers import ROOT, run_python, train
from tests.spill.test_same_table import twins


@pytest.fixture
def trained(spill):
    return [train(each, 10) for each in twins(spill)]


def files_of(table):
    return [segment.blob for segment in table._backend.store.tiers.backing.log.segments]


@pytest.mark.parametrize("room", [0, 4096, 50_000])
def test_a_full_disk_refuses_writes_and_leaves_reads_and_saves(trained, tmp_path, room):
    (table, twin), real, left = trained, os.pwrite, [room]

    def pwrite(descriptor, data, at):
        if not left[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        left[0] -= (count := real(descriptor, data[: left[0] // 4096 * 4096 or 4096], at))
        left[0] = max(left[0], 0)
        return count

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        with pytest.raises(OSError, match=r"spill folder .* Free some space") as caught:
            for step in range(10, 100):
                train(table, [step])
                train(twin, [step])
        assert caught.value.errno == errno.ENOSPC
        assert everything(table) == everything(twin)
        table.save(tmp_path)
    assert everything(st.load(tmp_path)) == everything(twin)
    assert everything(train(table, 20, seed=1)) == everything(train(twin, 20, seed=1))


def test_a_failed_read_changes_nothing(trained, tmp_path):
    (table, twin), files = trained, files_of(trained[0])
    table.save(tmp_path)
    kept, unreadable = [os.dup(f.descriptor) for f in files], os.open(os.devnull, os.O_WRONLY)
    for file in files:
        os.dup2(unreadable, file.descriptor)
    keys = twin.keys()
    for call in table.lookup, lambda k: table.add(k, 1), lambda k: table.prefetch(k).result():
        with pytest.raises(OSError, match="spill folder"):
            call(keys)
    with pytest.raises(OSError, match="could not read from the spill folder"):
        table.save(tmp_path)
    for descriptor, file in zip(kept, files, strict=True):
        os.dup2(descriptor, file.descriptor)
    for descriptor in *kept, unreadable:
        os.close(descriptor)
    assert everything(table) == everything(st.load(tmp_path)) == everything(twin)


def flip_a_bit(data):
    data[len(data) // 8] ^= 1


def swap_two_records(data):
    data[:28], data[28:56] = data[28:56], data[:28]


@pytest.mark.parametrize("damage", [flip_a_bit, swap_two_records, lambda data: data.__imul__(0)])
def test_a_damaged_or_short_record_is_never_served(spill, tmp_path, damage):
    table = st.SparseTable(4, cache_rows=5, spill=spill)
    for key in range(400):
        table[key] = key
    table.save(tmp_path)
    (path,) = spill.iterdir()
    damage(data := bytearray(path.read_bytes()))
    path.write_bytes(data)

    def lost_keys():
        for key in range(400):
            try:
                assert table[key].tolist() == [key] * 4
            except OSError as error:
                assert f"are lost: {key}. Load a checkpoint" in str(error)
                yield key

    lost = list(lost_keys())
    assert lost
    with pytest.raises(OSError, match="damaged"):
        table.save(tmp_path)
    assert np.array_equal(st.load(tmp_path)[np.arange(400)][:, 0], np.arange(400))
    table.shrink()  # compaction passes the damage, and gives it no fresh checksum
    assert list(lost_keys()) == lost
    table.erase(lost)
    table.save(tmp_path)
    assert len(st.load(tmp_path)) == 400 - len(lost)


def test_the_folder_may_be_deleted(trained, spill):
    shutil.rmtree(spill)
    assert everything(train(trained[0], 40)) == everything(train(trained[1], 40))


def test_files_go_with_their_table_and_others_stay(spill):
    (spill / "notes.txt").write_text("mine")
    one, twin = (train(each, 10) for each in twins(spill))
    own = set(spill.iterdir())
    other = train(twins(spill)[0], 10, seed=1)
    assert own < set(spill.iterdir())
    del other
    assert own == set(spill.iterdir())
    assert everything(one) == everything(twin)
    del one
    assert os.listdir(spill) == ["notes.txt"]


SCRIPT = """
import atexit, sys
import sparsetable as st
atexit.register(lambda: table.save(sys.argv[2]))
table = st.SparseTable(4, cache_rows=2, spill=sys.argv[1])
for key in range(10):
    table[key] = key
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("is_killed", [False, True])
def test_no_files_outlast_their_process(spill, tmp_path, is_killed):
    command, pipe = [sys.executable, "-c", SCRIPT, spill, tmp_path], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe) as child:
        child.stdout.readline()
        st.SparseTable(1, cache_rows=1, spill=spill)
        assert os.listdir(spill)
        if is_killed:
            child.send_signal(signal.SIGKILL)
    if is_killed:
        assert os.listdir(spill)
        st.SparseTable(1, cache_rows=1, spill=spill)
    else:
        assert st.load(tmp_path).values().sum() == 4 * 45
    assert not os.listdir(spill)


def test_workers_leave_no_files(spill):
    code = f"""
        import multiprocessing, os
        from tests.helpers import train
        from tests.spill.test_same_table import twins

        table = train(twins({str(spill)!r})[0], 10)
        own = set(os.listdir(table.spill))
        for method in "fork", "forkserver":
            with multiprocessing.get_context(method).Pool(1) as pool:
                script = "import builtins; builtins.kept = train(table, 10)"
                assert pool.apply(exec, (script, dict(train=train, table=table))) is None
            print(own == set(os.listdir(table.spill)))
        if not os.fork():
            table.lookup(table.keys()[:30])
            train(table, 10)
            os._exit(0)
        print(os.wait()[1] == 0 and own == set(os.listdir(table.spill)))
    """
    assert run_python(code).split() == ["True"] * 3


def test_a_forked_child_and_its_parent_each_have_a_whole_table(spill):
    code = f"""
        import os
        from sparsetable._store.spill import backing, log
        from tests.checkpoints.common import everything
        from tests.helpers import train
        from tests.spill.test_same_table import twins

        log.SEGMENT_BYTES = backing.SLACK_BYTES = backing.LEAST_PASS_BYTES = 8192
        table, twin = (train(each, 10) for each in twins({str(spill)!r}))
        table.prefetch(twin.keys())
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.read(reader, 1)  # by which time the parent has compacted every file away
        seed = 1 + bool(child)
        print(everything(train(table, 60, seed)) == everything(train(twin, 60, seed)), flush=True)
        if child:
            os.write(writer, b".")
            os.waitpid(child, 0)
            print(everything(table) == everything(twin), len(os.listdir(table.spill)) > 0)
    """
    assert run_python(code).split() == ["True"] * 4
    assert not os.listdir(spill)


@pytest.mark.parametrize("wait", ["pass", "future.exception(10)", "while not future.done(): pass"])
def test_a_forked_child_gets_the_rows_of_a_prefetch_that_was_running(spill, wait):
    code = f"""
        import os, signal, threading
        import numpy as np, sparsetable as st
        from sparsetable._store.spill.media import Disk

        table, keys = st.SparseTable((), cache_rows=5, spill={str(spill)!r}), np.arange(50)
        for part in keys.reshape(10, 5):
            table.set(part, part)
        real, parent, meeting = Disk.read, os.getpid(), threading.Barrier(2)

        def read(*arguments):
            if os.getpid() == parent:
                Disk.read = real
                meeting.wait(), meeting.wait()
            return real(*arguments)

        Disk.read = read
        future = table.prefetch(keys)
        meeting.wait()
        if child := os.fork():
            meeting.wait(), os.waitpid(child, 0)
        signal.alarm(20)
        table.set(keys, -1)
        {wait}
        print(np.array_equal(future.result(), keys), (table[keys] == -1).all())
    """
    assert run_python(code).split() == ["True"] * 4


def refuse(*_):
    raise OSError(errno.EINVAL, "refused")


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (fcntl, "fcntl", refuse),
        (fcntl, "flock", refuse),
        (media, "read_together", lambda *_: False),
    ],
    ids=["direct I/O", "locks", "the kernel's queue"],
)
def test_it_works_where_the_system_lacks(spill, monkeypatch, owner, name, replacement):
    monkeypatch.setattr(owner, name, replacement)
    monkeypatch.setattr(media, "_GAP", -1)  # so that there are many reads at once
    table, twin = (train(each, 20) for each in twins(spill, dim=100))
    assert everything(table) == everything(twin)


def test_a_disk_may_have_larger_sectors(spill, monkeypatch):
    def preadv(descriptor, buffers, at, real=os.preadv):
        return refuse() if at % 4096 else real(descriptor, buffers, at)

    def read(reads, *rest, real=media._read):
        return errno.EINVAL if (reads[:, 1:4] % 4096).any() else real(reads, *rest)

    monkeypatch.setattr(os, "preadv", preadv)
    monkeypatch.setattr(media, "_read", read)
    table, twin = (train(each, 10) for each in twins(spill))
    assert everything(table) == everything(twin)
