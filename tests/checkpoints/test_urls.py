"""Checkpoints at URLs, where there is no lock and no rename."""

import functools
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pytest

import sparsetable as st
from sparsetable import cli
from sparsetable._checkpoint import lockless, saving
from sparsetable._checkpoint.remote import RemoteFile, RemoteFolder
from tests.checkpoints.common import chain, everything, listed, trained
from tests.checkpoints.stores import files_at, new_url
from tests.checkpoints.test_faults import SAVER, at_call, pending, throw, turn_of
from tests.helpers import ROOT, run_python, train

REQUESTS = [
    (RemoteFile, "close"),
    *((RemoteFolder, n) for n in ("read", "names", "sizes", "remove")),
]
REQUESTS += [(fsspec.get_filesystem_class("memory"), "cp_file")]


@pytest.fixture(autouse=True)
def quick_store(monkeypatch):
    monkeypatch.setattr(lockless, "SETTLE", 0)


@pytest.fixture(params=["s3", "memory", "plain"])
def url(request):
    if request.param == "s3":
        request.getfixturevalue("s3")
    return new_url(request.param)


def intercept(patch, before=None, after=None):
    """Run functions around every request that a save depends on, at a memory:// URL."""

    def wrap(real):
        def call(*arguments):
            before and before()
            result = real(*arguments)
            after and after()
            return result

        return call

    for owner, name in REQUESTS:
        patch.setattr(owner, name, wrap(getattr(owner, name)))


def is_tidy(url):
    files = files_at(url)
    manifest = files.pop("manifest.json").decode()
    return all(name in manifest for name in files)


def test_deltas_refresh_verify_compact_and_mapping(url):
    table = chain(url)
    replica = st.load(url + "/")
    assert everything(replica) == everything(table)
    assert not replica.refresh()
    train(table, [4], batch=2).save(url, incremental=True, metadata=7)
    assert replica.refresh() and everything(replica) == everything(table)
    assert (st.io.verify(url)["deltas"], replica.metadata) == (2, 7)
    st.io.compact(url)
    mapped = st.load(url, mmap=True)
    assert everything(mapped) == everything(table)
    train(table, [5]).save(url)
    assert mapped.step == 5 and mapped.refresh() and everything(mapped) == everything(table)
    assert is_tidy(url)
    with pytest.raises(FileExistsError, match="neither wrote nor came from"):
        trained().save(url)


def test_files_of_many_requests(s3, monkeypatch):
    monkeypatch.setattr(RemoteFile, "read_size", 700_001)
    monkeypatch.setitem(fsspec.config.conf["s3"], "default_block_size", 5 << 20)
    table, url = st.EmbeddingTable(64), new_url("s3")
    table.insert(np.arange(25_000))
    table.save(url)
    assert st.io.verify(url)["rows"] == 25_000
    for mmap in False, True:
        assert np.array_equal(st.load(url, mmap=mmap).values(), table.values())


def test_a_folder_can_be_copied_to_a_url_and_back(tmp_path, url):
    table = chain(tmp_path / "a")
    system, root = fsspec.url_to_fs(url)
    for path in (tmp_path / "a").iterdir():
        system.pipe_file(f"{root}/{path.name}", path.read_bytes())
    train(table, [4], batch=2).save(Path(url), incremental=True)
    for name, data in files_at(url).items():
        (tmp_path / name).write_bytes(data)
    assert sorted(files_at(url)) == listed(tmp_path) and st.io.info(tmp_path)["deltas"] == 2
    assert everything(st.load(tmp_path)) == everything(table)


def test_a_collection_at_a_url(s3):
    tables, url = st.TableCollection({"a": trained(), "b": trained(5)}), new_url("s3")
    tables.save(url)
    replica = st.load(url)
    train(tables["a"], [9], batch=2)
    tables.save(url, incremental=True)
    assert replica.refresh() and st.io.verify(url)["deltas"] == 1
    assert [everything(replica[n]) for n in "ab"] == [everything(tables[n]) for n in "ab"]


def test_a_model_at_a_url(s3):
    torch = pytest.importorskip("torch")
    from sparsetable.torch import Embedding, load, save

    model, fresh = (torch.nn.Sequential(Embedding(4), torch.nn.Linear(4, 1)) for _ in range(2))
    optimizer, url = torch.optim.Adam(model.parameters()), new_url("s3")
    for keys in torch.arange(50), torch.arange(3):
        model(keys).sum().backward()
        optimizer.step()
        save(url, model, optimizer, incremental=True, metadata=len(keys))
    assert (load(url, fresh), st.io.info(url)["deltas"]) == (3, 1)
    assert torch.equal(fresh(torch.arange(60)), model(torch.arange(60)))


def test_shards_reach_a_url_with_their_callers_options(s3, new_sharded):
    table, url = new_sharded(4, shards=2, optimizer=st.optim.Adam(0.01)), new_url("s3")
    train(table, 3).save(url)
    replica = new_sharded.load(url, shards=2)
    train(table, [3], batch=4).save(url, incremental=True)
    assert replica.refresh() and st.io.info(url)["deltas"] == 1
    assert everything(replica) == everything(st.load(url)) == everything(table)


def test_the_command_takes_urls(s3, capsys):
    table = chain(url := new_url("s3"))
    for command in "verify", "compact", "info":
        assert cli.main([command, url]) == 0
        assert f"{len(table)}" in capsys.readouterr().out
    assert cli.main(["info", f"{url}/nothing"]) == 1
    assert f"{url}/nothing/manifest.json is missing" in capsys.readouterr().err


def test_damage_is_named(url):
    chain(url)
    system, root = fsspec.url_to_fs(url)
    name, data = next(file for file in files_at(url).items() if file[0].endswith("values.npy"))
    for harm, fault in (data[:-1] + b"?", "checksum"), (data[:-1], "bytes"), (None, "missing"):
        system.pipe_file(f"{root}/{name}", harm) if harm else system.rm_file(f"{root}/{name}")
        for read in st.load, st.io.verify:
            with pytest.raises(st.CheckpointError, match=f"{name} is .*{fault}"):
                read(url)


def test_a_reader_whose_files_are_replaced_reads_the_new_ones(monkeypatch):
    table, url, real = st.EmbeddingTable(64), new_url("memory"), RemoteFile.read_into
    table.insert(np.arange(5000))
    table.save(url)

    def read_into(file, data, at):
        if len(data) > 1 << 20 and len(table) == 5000:
            table.insert(-1)
            table.save(url)
        return real(file, data, at)

    monkeypatch.setattr(RemoteFile, "read_into", read_into)
    assert len(st.load(url)) == 5001


# ---- Faults and rivals


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_fault_at_any_request_leaves_a_whole_state(incremental, when, is_killed):
    """A killed saver is one whose every later request fails."""
    seen = []
    for number in itertools.count():
        table, old = pending(url := new_url("memory"))
        calls, raised = itertools.count(), False

        def fault(calls=calls, number=number):
            if (call := next(calls)) == number or (is_killed and call > number):
                raise TimeoutError

        with pytest.MonkeyPatch.context() as patch:
            intercept(patch, **{when: fault})
            try:
                table.save(url, incremental=incremental)
            except OSError:
                raised = True
        loaded = st.load(url)
        seen.append([old, everything(table)].index(everything(loaded)))
        assert raised or seen[-1]
        train(saver := loaded if is_killed else table, [5]).save(url, incremental=True)
        assert everything(st.load(url)) == everything(saver) and is_tidy(url)
        if next(calls) <= number:
            break
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 1)


def test_a_killed_first_save_is_in_nobodys_way(monkeypatch):
    url = new_url("memory")
    with monkeypatch.context() as patch:
        for name in "rename", "remove":
            patch.setattr(RemoteFolder, name, lambda *_: throw(TimeoutError()))
        with pytest.raises(TimeoutError):
            trained().save(url)
    assert len(files_at(url)) > 3
    trained().save(url)
    assert is_tidy(url)


class Turns:
    """Runs savers as if they were processes: one request at a time, in a given order."""

    def __init__(self, patch):
        self.turn, self.back = {}, threading.Semaphore(0)
        patch.setattr(saving, "_savers", self)
        intercept(patch, before=self.wait)

    def setdefault(self, key, saver):
        return saver

    def get(self, key):
        return None

    def wait(self):
        if turn := self.turn.get(threading.current_thread()):
            self.back.release()
            turn.acquire()

    def run(self, jobs, order):
        """Each job's error, or None."""
        results = {}

        def work(number):
            self.wait()
            try:
                results[number] = jobs[number]()
            except Exception as error:
                results[number] = error
            self.back.release()

        threads = [threading.Thread(target=work, args=[i], daemon=True) for i in range(len(jobs))]
        for thread in threads:
            self.turn[thread] = threading.Semaphore(0)
            thread.start()
            self.back.acquire()
        for number in itertools.chain(order, itertools.cycle(range(len(jobs)))):
            if len(results) == len(jobs):
                return [results[number] for number in range(len(jobs))]
            if number not in results:
                self.turn[threads[number]].release()
                self.back.acquire()


def bursts(seed, savers):
    rng = np.random.default_rng(seed)
    return np.repeat(rng.integers(0, savers, 200), rng.choice([1, 1, 2, 3, 9], 200)).tolist()


@pytest.mark.parametrize("is_first", [False, True])
def test_of_savers_that_race_at_most_one_succeeds_and_it_is_whole(monkeypatch, is_first):
    turns, winners = Turns(monkeypatch), set()
    for seed in range(60):
        url = new_url("memory")
        old = None if is_first else everything(chain(url))
        tables = [train(trained() if is_first else st.load(url), [9], i) for i in range(3)]
        saves = [functools.partial(t.save, url, incremental=t is tables[0]) for t in tables]
        errors = turns.run(saves, bursts(seed, 3))
        assert all(isinstance(error, st.CheckpointError | None) for error in errors), errors
        assert errors.count(None) <= 1
        if None in errors:
            winners.add(winner := errors.index(None))
            assert everything(st.load(url)) == everything(tables[winner]) and is_tidy(url)
        elif not is_first:
            assert everything(st.load(url)) == old
    assert winners == {0, 1, 2}


def test_savers_that_bid_at_once_step_aside_and_remove_no_live_bid(monkeypatch):
    monkeypatch.setattr(lockless, "SETTLE", 1000)
    turns = Turns(monkeypatch)
    monkeypatch.setattr(lockless.time, "sleep", lambda seconds: turns.wait())
    monkeypatch.setattr(lockless, "withdraw", None)
    chain(url := new_url("memory"))
    saves = [functools.partial(st.load(url).save, url) for _ in range(2)]
    errors = turns.run(saves, [0, 1] * 50 + bursts(0, 2))
    assert sorted(isinstance(error, FileExistsError) for error in errors) == [False, True]
    assert None in errors and is_tidy(url)


def test_a_trainer_and_compaction_lose_nothing_to_each_other(monkeypatch):
    turns, compacted = Turns(monkeypatch), set()
    for seed in range(40):
        table = chain(url := new_url("memory"))

        def save_twice(table=table, url=url):
            for step in 4, 5:
                train(table, [step], batch=2).save(url, incremental=True)

        jobs = save_twice, functools.partial(st.io.compact, url)
        saved, compaction = turns.run(jobs, [1] * 3 * seed + bursts(seed, 2))
        assert saved is None and isinstance(compaction, st.CheckpointError | None)
        assert everything(st.load(url)) == everything(table)
        compacted.add(compaction is None)
    assert compacted == {False, True}


def test_a_stalled_winner_does_not_remove_its_successors_files(monkeypatch):
    table, rename = chain(url := new_url("memory")), RemoteFolder.rename
    successors = []

    def stall(folder, *names):
        rename(folder, *names)
        if not successors:
            successors.append(train(st.load(url), [7]))
            successors[0].save(url)

    Turns(monkeypatch)
    monkeypatch.setattr(RemoteFolder, "rename", stall)
    table.save(url)
    assert everything(st.load(url)) == everything(successors[0])


def test_a_saver_that_stalls_before_its_commit_cannot_make_it(url, monkeypatch):
    table, rename = chain(url), RemoteFolder.rename
    rival = train(st.load(url), [7])
    overtake = at_call(0, lambda: rival.save(url))
    Turns(monkeypatch)
    monkeypatch.setattr(RemoteFolder, "rename", lambda *given: overtake() or rename(*given))
    with pytest.raises(st.CheckpointError, match="neither wrote nor came from"):
        table.save(url)
    assert everything(st.load(url)) == everything(rival) and is_tidy(url)


def test_a_process_that_saves_to_s3_can_be_read_meanwhile_and_killed(s3):
    table, url = st.SparseTable(8, dtype="int32"), new_url("s3")
    table.set(np.arange(20_000), 0)
    table.save(url, metadata=0)
    replica, command = st.load(url), [sys.executable, "-c", SAVER, url]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as saver:
        try:
            while turn_of(replica) < 4:
                assert saver.poll() is None
                replica.refresh()
        finally:
            saver.kill()
    survivor = st.load(url)
    assert turn_of(survivor) >= turn_of(replica)
    survivor.save(url)
    assert is_tidy(url)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_refreshes_with_a_client_of_its_own(s3):
    table = chain(url := new_url("s3"))
    replica = st.load(url)
    train(table, [4]).save(url)
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(replica.refresh() and replica.step)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5


# ---- Kinds of URL


def test_a_file_url_is_a_local_folder(tmp_path):
    table = chain(f"file://{tmp_path}")
    for path in tmp_path, Path(f"file://{tmp_path}"):
        assert everything(st.load(path)) == everything(table)


def test_a_cache_does_not_hide_a_newer_save(tmp_path, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "simplecache", {"cache_storage": str(tmp_path)})
    table = chain(url := "memory://bucket/cached")
    replica = st.load(f"simplecache::{url}")
    train(table, [4]).save(url)
    assert replica.refresh() and everything(replica) == everything(table)
    assert list(tmp_path.iterdir())


def test_a_plain_web_server_serves_a_checkpoint(tmp_path):
    table = st.EmbeddingTable(64)
    table.insert(np.arange(5000))
    table.save(tmp_path / "items")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            loaded = st.load(f"http://127.0.0.1:{server.server_port}/items")
        finally:
            server.shutdown()
    assert everything(loaded) == everything(table)


def test_a_mistyped_bucket_is_not_made(s3):
    with pytest.raises(FileNotFoundError, match=r"s3://bukcet/m.*bucket does not exist"):
        trained().save("s3://bukcet/m")
    assert fsspec.filesystem("s3").ls("", refresh=True) == ["bucket"]


def test_a_message_does_not_show_a_password():
    with pytest.raises(st.CheckpointError, match=r"memory://me:\*\*\*@host/m/manifest.json is"):
        st.load("memory://me:secret@host/m")


def test_a_missing_package_is_named_and_none_is_imported_until_it_is_used(tmp_path):
    printed = run_python(f"""
        import json, os, sys, sparsetable as st, sparsetable.cli
        os.chdir({str(tmp_path)!r})
        table, messages = st.SparseTable(1), []
        table.save("here")
        assert not {{"fsspec", "pyarrow", "matplotlib"}} & set(sys.modules)
        for hidden, url in ("fsspec", "s3://b/m"), ("s3fs", "s3://b/m"), ("", "s4://b/m"):
            sys.modules[hidden] = None
            try:
                table.save(url)
            except (ImportError, ValueError) as error:
                messages.append(str(error))
            del sys.modules[hidden]
        print(json.dumps(messages))
    """)
    no_fsspec, no_s3fs, unknown = json.loads(printed)
    assert "pip install fsspec" in no_fsspec and "Install s3fs" in no_s3fs and "s4://" in unknown
    assert os.listdir(tmp_path) == ["here"]
