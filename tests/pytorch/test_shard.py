"""A model whose tables are divided among 1, 2 and 3 ranks. sharded.py has what the ranks run."""

import re
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sparsetable as st
from sparsetable.torch import Embedding, load, save, shard
from tests.helpers import ROOT
from tests.pytorch import sharded
from tests.pytorch.ranks import as_one_rank, on_ranks
from tests.pytorch.sharded import ADAGRAD, CASES, Model, cases_for, new_optimizer, rows_of, state_of

assert_same = partial(assert_close, rtol=0, atol=0)


def on_one_rank(work, folder):
    with as_one_rank():
        return [work(0, folder)]


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """Each launch goes on from the checkpoint of the one before, and the first from no ranks'."""
    earlier, model = tmp_path_factory.mktemp("plain"), Model(5, **ADAGRAD, admit_after=2)
    optimizer = new_optimizer(model, True)
    model(sharded.batch_of(0, 0)).sum().backward()
    optimizer.step()
    save(earlier, model, optimizer)
    state, found = state_of(model), {}
    for size in 3, 2, 1:
        folder, work = tmp_path_factory.mktemp("ranks"), partial(sharded.work, earlier=earlier)
        ranks = (
            on_ranks(size, work, folder, sharded.losses) if size > 1 else on_one_rank(work, folder)
        )
        found[size] = SimpleNamespace(ranks=ranks, size=size, folder=folder, earlier=state)
        earlier, state = folder / "model", ranks[0]["saved"]
    return found


@pytest.fixture(params=[1, 2, 3])
def launch(launches, request):
    return launches[request.param]


@pytest.fixture(params=[2, 3])
def several(launches, request):
    return launches[request.param].ranks


@pytest.mark.parametrize(("size", "case"), [(n, c) for n in (1, 2, 3) for c in cases_for(n)])
def test_it_gives_the_results_of_replicas_and_holds_each_row_once(launches, size, case):
    launch = launches[size]
    # Replicas average after each pass, which rounds otherwise than once at the step.
    check = (
        partial(assert_close, rtol=1e-4, atol=1e-4) if "accum" in CASES[case][0] else assert_same
    )
    for (expected, _), (state, _) in (results[case] for results in launch.ranks):
        check(state, expected)
    for name, rows in launch.ranks[0][case][0][1].items():
        assert sum(results[case][1][1][name] for results in launch.ranks) == rows


def test_a_gradient_that_one_rank_refuses_raises_on_all_and_nothing_moves(launch):
    for error, before, after, steps in (results["refused"] for results in launch.ranks):
        assert error.startswith("FloatingPointError") and "key 7" in error and "module.bag" in error
        assert_same(before, after)
        assert steps == 2


def test_the_ranks_divide_max_rows_and_each_reports_its_evictions(launch):
    for tables, reported in (results["bounded"] for results in launch.ranks):
        assert {limit for limit, _, _ in tables} == {9}
        assert reported == sum(evicted for _, _, evicted in tables) > 0
    rows = np.sum([[n for _, n, _ in results["bounded"][0]] for results in launch.ranks], axis=0)
    assert rows.max() == 9


def test_a_tables_own_calls_take_all_ranks_batches_as_one(launch):
    expected = {key: key for key in range(10 * launch.size) if key % 10 < 8}
    expected |= {0: launch.size, 1: 1 - 2 * launch.size}
    found = [results["by hand"] for results in launch.ranks]
    assert sorted(key for own in found for key in own["keys"]) == sorted(expected)
    for rank, own in enumerate(found):
        assert own["rows"] == [expected.get(key, -9) for key in range(40)]
        assert (own["new"], own["erased"]) == ([True] * 10, 2 * launch.size)
        drawn = Counter(own["drawn"])
        even = dict.fromkeys(expected, 4000 / len(expected)) if rank != 1 else {}
        assert drawn == pytest.approx(even, rel=0.3)
        assert own["in"] == [True, False]
        assert own["absent"].startswith("KeyError") == (rank == 0)


def test_a_collection_takes_as_many_rounds_as_one_table(launch):
    assert launch.ranks[0]["exchanges"] == {1: 4, 12: 4}


def test_plain_sums_have_the_bits_of_a_whole_collection(launch):
    for results in launch.ranks:
        assert_same(*results["plain sums"])


def test_a_large_table_is_divided_evenly(launch):
    for is_right, rows in (results["large"] for results in launch.ranks):
        assert is_right and rows == pytest.approx(60_000 / launch.size, 0.05)


def test_a_checkpoint_loads_on_other_ranks_and_resumes_to_the_same_bits(launch):
    for results in launch.ranks:
        assert_same(results["loaded"], launch.earlier)
        assert_same(*results["extended"])
        first, second, copied = results["resumed"]
        assert_same(first, second)
        assert_same(first, copied)
        assert_same(*results["from a state_dict"])
        assert results["metadata"] == 1


def test_a_checkpoint_loads_in_one_process(launch):
    load(launch.folder / "model", model := Model(**ADAGRAD, admit_after=2))
    assert_same(state_of(model), launch.ranks[0]["saved"])
    about = st.io.info(launch.folder / "model")["tables"]["bag"]
    assert about["shards"] == launch.size and about["deltas"]
    table = st.load(launch.folder / "table")
    assert_same(rows_of(table), launch.ranks[0]["saved"]["item"])
    assert table.metadata == "items"
    keys = table.keys()
    assert np.array_equal(st.load(launch.folder / "small")[keys], table.astype("qint8")[keys])


def test_a_checkpoint_loads_as_a_sharded_table(launches, new_sharded):
    folder, saved = launches[3].folder, launches[3].ranks[0]["saved"]
    with new_sharded.load(folder / "table") as table:
        assert_same(rows_of(table), saved["item"])
    with new_sharded((2, 3), **ADAGRAD, admit_after=2) as table:
        (model := Model(**ADAGRAD, admit_after=2)).bag.table = table
        load(folder / "model", model)
        assert_same(state_of(model), saved)


def test_a_save_or_load_that_fails_on_one_rank_fails_on_all(launch):
    for results in launch.ranks:
        assert "overwrite=True" in results["foreign"]
        assert results["full"].startswith("OSError") and "No space" in results["full"]
        assert "is damaged" in results["damaged"][0] and results["damaged"][1] == 0


def test_one_ranks_rows_never_pass_for_the_table(launch):
    assert all("sparsetable.torch.save" in e for each in launch.ranks for e in each["copies"])


def test_a_reset_gives_all_ranks_one_new_seed(several):
    assert len({0, *(results["seed"] for results in several)}) == 2


def test_ranks_that_are_out_of_step_all_raise(several):
    for skipped, crossed, unlike in (results["out of step"] for results in several):
        assert "out of step" in skipped and "a forward pass" in skipped and "a step" in skipped
        assert "out of step" in crossed and "the same tables" in unlike


def test_a_group_has_the_rows_of_its_own_first_rank(several):
    assert [results["subgroup"] for results in several] == [[0], [1], [1]][: len(several)]


@pytest.mark.parametrize("loss", ["silent", "dead"])
def test_a_lost_rank_gives_an_error_within_the_timeout_and_no_row_afterwards(several, loss):
    for (first, second), seconds in (results[loss] for results in several[:-1]):
        assert first.startswith("RuntimeError") and "cut short" in second
        assert seconds < 10 * sharded.TIMEOUT  # and not the 30 minutes of torch's default


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_that_reads_a_divided_table_raises():
    with as_one_rank():
        lookup = shard(Embedding(2)).table.lookup
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
        with pytest.raises(RuntimeError, match="a forked process such as a DataLoader"):
            list(torch.utils.data.DataLoader([1], collate_fn=lookup, **options))


def test_a_read_that_another_threads_comes_into_raises(monkeypatch):
    def swap(*arguments):
        monkeypatch.undo()
        asked = ranks.swap(*arguments)
        with ThreadPoolExecutor(1) as other:
            assert other.submit(table.lookup, [2]).result() == 2
        return asked

    with as_one_rank():
        table = shard(Embedding(1)).table
        table.set([1, 2], [[1], [2]])
        monkeypatch.setattr(ranks := table._backend.ranks, "swap", swap)
        with pytest.raises(RuntimeError, match="two threads"):
            table.lookup([1])
        assert table.lookup([1]) == 1


def test_shard_names_what_it_lacks():
    with pytest.raises(RuntimeError, match="init_process_group"):
        shard(Embedding(4))
    with pytest.raises(ValueError, match="has no sparsetable"):
        shard(torch.nn.Linear(1, 1))


def test_the_example_learns_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place]
    command += [ROOT / "examples/ranks.py", "--epochs=2", "--batch=20000", "--checkpoint", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr
    printed = done.stdout
    *_, (score, mean) = re.findall(r"RMSE (\S+), against (\S+)", printed)
    assert float(score) < 0.8 * float(mean)
    rows = [int(each.replace(",", "")) for each in re.findall(r"holds (\S+) rows", printed)]
    assert len(rows) == 2 and sum(rows) == st.io.info(tmp_path)["rows"]
