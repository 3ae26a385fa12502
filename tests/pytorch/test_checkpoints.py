"""sparsetable.torch.save and load. test_ddp.py has them on two ranks."""

import copy
import itertools
import json
import os
import signal
import tracemalloc
from contextlib import nullcontext, suppress

import numpy as np
import pytest
import torch
from torch import nn

import sparsetable as st
from sparsetable._checkpoint.folder import LocalFolder
from sparsetable._checkpoint.npy import Writer
from sparsetable.torch import Embedding, EmbeddingBag, SparseOptimizer, load, save, shard
from tests.helpers import contents
from tests.pytorch.ranks import as_one_rank
from tests.pytorch.test_following import plain_net
from tests.pytorch.test_state import assert_same_bits
from tests.pytorch.twins import KEYS, LR, WIDTH, fit, new_net


class Model(nn.Module):
    def __init__(self, own_rule):
        super().__init__()
        new = (lambda **s: new_net(st.optim.Adagrad(LR), **s)) if own_rule else plain_net
        self.large, self.bounded = new(), new(admit_after=2, max_rows=8)
        self.tied, self.norm = EmbeddingBag(table=self.large.layer.table), nn.BatchNorm1d(3)

    def forward(self, keys):
        return self.norm(self.large(keys) + self.bounded(keys)) + self.tied(keys)[:, :3]


def new_run(own_rule=False):
    model = Model(own_rule)
    model.large.layer.table.insert(range(100, 2000))
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    return model, SparseOptimizer(model, dense=optimizer) if own_rule else optimizer


def deltas(folder):
    return st.io.info(folder)["tables"]["large.layer"]["deltas"]


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("own_rule", [False, True])
def test_a_run_resumes_to_the_same_bits(tmp_path, own_rule, incremental):
    first = run = new_run(own_rule)
    for step in range(3):
        for each in {first, run}:
            fit(*each, [step, step + 9])
            each[0].large.layer.table.erase(100 + step)
        save(tmp_path, *run, incremental=incremental, metadata={"step": step})
        run = new_run(own_rule)
        assert load(tmp_path, *run) == {"step": step}
        assert_same_bits(run[0], first[0])
    assert deltas(tmp_path) == 2 * incremental
    assert list(st.io.verify(tmp_path)["tables"]) == ["large.layer", "bounded.layer"]


def test_a_compiled_model_shares_its_checkpoints_with_a_plain_one(tmp_path):
    model, fresh = fit(*new_run(), 1), new_run()[0]
    save(tmp_path, torch.compile(model))
    assert load(tmp_path, fresh) is None
    assert_same_bits(fresh, model)


def test_tables_that_changed_places_are_saved_whole(tmp_path):
    model, fresh = (nn.ModuleList([Embedding(2), Embedding(2)]) for _ in range(2))
    for at, layer in enumerate(model):
        layer.table.insert(range(at, 100))
    save(tmp_path, model)
    model[0], model[1] = model[1], model[0]
    save(tmp_path, model, incremental=True)
    load(tmp_path, fresh)
    assert_same_bits(fresh, model)


def test_a_table_that_was_cut_on_loading_is_saved_whole(tmp_path):
    source, gone, fresh = Embedding(2), [], Embedding(2)
    source.table.insert(range(100))
    save(tmp_path, source)
    load(tmp_path, cut := Embedding(2, max_rows=90, on_evict=lambda keys, _: gone.extend(keys)))
    save(tmp_path, cut, incremental=True)
    load(tmp_path, fresh)
    assert (contents(fresh.table), len(gone)) == (contents(cut.table), 100 - len(cut.table))


def test_a_rate_that_numpy_computed_is_loaded(tmp_path):
    model, optimizer = new_run()
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: np.cos(1))
    save(tmp_path, model, optimizer)
    load(tmp_path, *(fresh := new_run()))
    assert fresh[1].param_groups[0]["lr"] == LR * np.cos(1)


@pytest.mark.measures_memory
def test_saving_copies_no_table(tmp_path):
    layer = Embedding(256)
    layer.table.insert(range(64_000))
    tracemalloc.start()
    try:
        save(tmp_path, layer)
        assert tracemalloc.get_traced_memory()[1] < layer.table.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("incremental", [False, True])
@pytest.mark.parametrize("failing", [(Writer, "finish"), (LocalFolder, "rename")])
def test_a_save_that_fails_anywhere_leaves_the_last_one(
    tmp_path, monkeypatch, failing, incremental
):
    def fail_once(*arguments):
        if not next(calls):
            raise OSError("the disk is full")
        return real(*arguments)

    run, real, fresh = new_run(), getattr(*failing), new_run()[0]
    before = copy.deepcopy(fit(*run, 1).state_dict())
    save(tmp_path, *run)
    names = sorted(os.listdir(tmp_path))
    fit(*run, [1, 2])
    monkeypatch.setattr(*failing, fail_once)
    for count in range(100):
        calls = iter(range(count, -100, -1))
        try:
            save(tmp_path, *run, incremental=incremental)
            break
        except OSError:
            load(tmp_path, fresh)
            torch.testing.assert_close(fresh.state_dict(), before, rtol=0, atol=0)
            assert sorted(os.listdir(tmp_path)) == names
    load(tmp_path, fresh)
    assert_same_bits(fresh, run[0])
    assert count > 0 and deltas(tmp_path) == incremental


def test_a_signal_handler_may_save_during_a_save(tmp_path, monkeypatch):
    def finish(writer):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)
        return writer.finish()

    run, fresh, saved = new_run(), new_run()[0], []
    fit(*run, 1)
    monkeypatch.setattr(Writer, "finish", finish)
    previous = signal.signal(signal.SIGUSR1, lambda *_: saved.append(save(tmp_path, *run)))
    try:
        save(tmp_path, *run)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    load(tmp_path, fresh)
    assert saved
    assert_same_bits(fresh, run[0])


@pytest.mark.slow
@pytest.mark.parametrize("is_divided", [False, True])
def test_a_network_that_fails_at_any_request_changes_nothing(monkeypatch, is_divided):
    system = pytest.importorskip("fsspec.implementations.memory").MemoryFileSystem

    def fetch(*arguments, real=system.cat_file, **options):
        if next(requests) >= count:
            raise ConnectionResetError
        return real(*arguments, **options)

    def held(model, optimizer):
        tables = [contents(net.layer.table) for net in (model.large, model.bounded)]
        return tables, model.norm.running_mean.tolist(), len(optimizer.state)

    source, target, url = new_run(), new_run(), f"memory://failing/{is_divided}"
    fit(*source, 2)
    save(url, *source)
    monkeypatch.setattr(system, "cat_file", fetch)
    with as_one_rank() if is_divided else nullcontext():
        if is_divided:
            shard(target[0])
        before = held(*target)
        for count in range(100):  # noqa: B007, since `fetch` reads it
            requests = itertools.count()
            with suppress(OSError):
                load(url, *target)
                break
            assert held(*target) == before
        assert count > 10 and held(*target) == held(*source) != before
    system().rm(url, recursive=True)


def test_other_rows_than_a_mapped_tables_change_nothing(tmp_path):
    model = nn.Sequential(Embedding(2), nn.Linear(2, 1))
    model[0].table.save(tmp_path / "rows")
    model[0].table.insert([1])
    save(tmp_path / "model", model)
    served = nn.Sequential(Embedding(table=st.load(tmp_path / "rows", mmap=True)), nn.Linear(2, 1))
    before = served[1].weight.clone()
    with pytest.raises(ValueError, match="read-only"):
        load(tmp_path / "model", served)
    assert torch.equal(served[1].weight, before)


def test_a_failure_in_the_second_pass_says_that_the_model_is_partly_loaded(tmp_path):
    save(tmp_path, *(run := new_run()))
    run[1].register_load_state_dict_post_hook(lambda _: min(tmp_path.glob("*-keys.npy")).unlink())
    with pytest.raises(st.CheckpointError, match="partly loaded"):
        load(tmp_path, *run)


def test_damage_to_any_file_changes_nothing(tmp_path):
    fit(*(run := new_run()), 2)
    save(tmp_path, *run)
    model, optimizer = new_run()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for file in tmp_path.iterdir():
        whole = file.read_bytes()
        file.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        for read in lambda: load(tmp_path, model, optimizer), lambda: st.io.verify(tmp_path):
            with pytest.raises(st.CheckpointError, match=file.name):
                read()
        file.write_bytes(whole)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


@pytest.mark.parametrize(
    ("name", "module", "message"),
    [
        ("norm", nn.BatchNorm1d(4), r"'norm.weight' is stored as \[3\]"),
        ("more", nn.Linear(1, 1), "only one has 'more.bias'"),
        ("tied", Embedding(WIDTH), "only one has the table 'tied'"),
        ("bounded", plain_net(dtype="bfloat16"), "same dim and dtype"),
    ],
)
def test_the_checkpoint_of_another_model_changes_nothing(tmp_path, name, module, message):
    save(tmp_path, fit(*new_run(), 1))
    setattr(model := new_run()[0], name, module)
    before = model.large(KEYS)
    with pytest.raises(st.CheckpointError, match=message):
        load(tmp_path, model)
    assert torch.equal(model.large(KEYS), before)


def test_a_models_deltas_can_be_compacted(tmp_path):
    model, optimizer = new_run()
    model.tied.table.insert(range(1000))
    save(tmp_path, model, optimizer)
    model.tied.table.erase([5])
    save(tmp_path, model, optimizer, incremental=True)
    assert st.io.info(tmp_path)["deltas"]
    st.io.compact(tmp_path)
    assert not st.io.verify(tmp_path)["deltas"]
    load(tmp_path, *(resumed := new_run()))
    torch.testing.assert_close(resumed[0].state_dict(), model.state_dict(), rtol=0, atol=0)


def test_each_kind_of_folder_names_the_way_to_open_it(tmp_path):
    model, optimizer = new_run()
    save(tmp_path / "model", model)
    model.tied.table.save(tmp_path / "table")
    for call, message in [
        (lambda: st.load(tmp_path / "model"), "sparsetable.torch.load"),
        (lambda: load(tmp_path / "table", model), "sparsetable.load"),
        (lambda: load(tmp_path / "model", model, optimizer), "holds no optimizer"),
        (lambda: save(tmp_path / "table", model), "overwrite=True"),
        (lambda: save(tmp_path / "model", new_run()[0]), "overwrite=True"),
    ]:
        with pytest.raises(st.CheckpointError, match=message):
            call()
    manifest = json.loads((tmp_path / "model" / "manifest.json").read_text())
    assert (manifest["format"], manifest["version"]) == ("sparsetable bundle", 1)
    save(tmp_path / "table", model, overwrite=True)
    assert len(os.listdir(tmp_path / "table")) == len(os.listdir(tmp_path / "model"))
