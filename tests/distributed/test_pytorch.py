import copy
from functools import partial

import pytest
import torch

import sparsetable as st
from sparsetable.distributed import ShardedTable
from sparsetable.torch import Embedding, EmbeddingBag, SparseOptimizer, load, save
from tests.distributed.common import ADAM, COUNTING, KEYS, record_calls, together
from tests.helpers import contents, run_python


def new_model(kind, table):
    torch.manual_seed(0)
    return torch.nn.Sequential(kind(table=table), torch.nn.Linear(4, 1))


def fit(model, steps):
    optimizer = SparseOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for step in steps:
        keys = torch.randint(-50, 50, (16, 3), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        (model(keys) - 1).square().mean().backward()
        optimizer.clip_grad_norm_(0.5)
        optimizer.step()
        schedule.step()
    return model


@pytest.mark.parametrize(
    "kind", [Embedding, *(partial(EmbeddingBag, mode=mode) for mode in ("sum", "mean", "max"))]
)
def test_a_model_trains_to_the_bits_that_it_has_on_a_local_table(new_sharded, kind):
    local, table = st.EmbeddingTable(4, **ADAM), new_sharded(4, shards=3, **ADAM)
    models = [fit(new_model(kind, each), range(5)) for each in (local, table)]
    assert contents(table) == contents(local)
    assert torch.equal(models[0][1].weight, models[1][1].weight)


def test_a_step_with_a_schedule_is_still_one_round_each_way(new_sharded, monkeypatch):
    model, calls = new_model(Embedding, new_sharded(4, **ADAM)), record_calls(monkeypatch)
    fit(model, range(3))
    assert [method for method, _ in calls] == ["read", "read", "step", "step"] * 3


def test_a_state_dict_goes_between_local_and_sharded_models(new_sharded):
    local = fit(new_model(Embedding, st.EmbeddingTable(4, **ADAM)), range(3))
    table = new_sharded(4, optimizer=local[0].table.optimizer)
    sharded, back = new_model(Embedding, table), new_model(Embedding, st.EmbeddingTable(4))
    local[0].table.metadata = {"epoch": 3}
    sharded.load_state_dict(local.state_dict())
    assert new_sharded.connect(table.name).metadata == {"epoch": 3}
    twin = copy.deepcopy(sharded)
    back.load_state_dict(fit(sharded, range(3, 6)).state_dict())
    assert contents(twin[0].table) == contents(local[0].table)
    expected = contents(fit(local, range(3, 6))[0].table)
    assert contents(new_sharded.connect(table.name)) == contents(back[0].table) == expected


@pytest.mark.parametrize("rule", [None, st.optim.AdamW()])
def test_shards_follow_a_torch_optimizer_and_resume_from_one_checkpoint(
    new_sharded, tmp_path, rule
):
    def new_run(new_table):
        model = new_model(Embedding, new_table(4, optimizer=rule, seed=1))
        return model, torch.optim.AdamW(model.parameters(), 0.1)

    def train(model, optimizer):
        for step in range(3):
            optimizer.zero_grad()
            model(torch.tensor(KEYS[step:])).square().mean().backward()
            optimizer.step()
        return contents(model[0].table)

    local, sharded, resumed = map(new_run, [st.EmbeddingTable, new_sharded, new_sharded])
    assert train(*sharded) == train(*local)
    save(tmp_path, *sharded)
    load(tmp_path, *resumed)
    assert train(*resumed) == train(*local)


def test_a_sharded_table_stays_when_its_model_moves_and_can_be_reset(new_sharded):
    table = new_sharded(4, **ADAM)
    model, seed = fit(new_model(Embedding, table), range(1)).to("meta"), table.seed
    assert model(torch.tensor(KEYS)).is_meta
    model[0].reset_parameters()
    assert (len(table), table.step, table.seed == seed) == (0, 0, False)


def test_an_overflow_in_one_table_moves_no_other(new_sharded):
    model = torch.nn.ModuleList(Embedding(table=new_sharded(1, **COUNTING)) for _ in range(2))
    model[1].table[7] = 3e38
    optimizer, keys = SparseOptimizer(model), torch.tensor(KEYS)
    for module, grad in zip(model, (1, -1e38), strict=True):
        module(keys).backward(torch.full((len(keys), 1), float(grad)))
    with pytest.raises(FloatingPointError, match="key 7 "):
        optimizer.step()
    assert [module.table.step for module in model] == [0, 0]


def test_a_handle_with_an_old_optimizer_leaves_the_new_ones_state(new_sharded):
    table = new_sharded(1, **COUNTING)
    module = Embedding(table=new_sharded.connect(table.name))
    optimizer = SparseOptimizer(module, dense=torch.optim.SGD([torch.zeros(1)]))
    table.optimizer = st.optim.Adagrad()
    table.update(5, [2])
    module(torch.tensor([6])).backward(torch.tensor([[1e38]]))
    with pytest.raises(FloatingPointError, match="key 6 "):
        optimizer.step()
    assert table.state(5)["sum"] == 4


def test_trainers_step_together_through_their_optimizers(new_sharded):
    table = new_sharded(1, trainers=2, **COUNTING)

    def run(number):
        module = Embedding(table=new_sharded.connect(table.name, trainer_id=number))
        optimizer = SparseOptimizer(module)
        (-module(torch.tensor(KEYS)).sum()).backward()
        optimizer.step()

    assert together(partial(run, 0), partial(run, 1)) == [None, None]
    assert (set(table.values().ravel()), table.step) == ({2}, 1)


def test_data_parallel_ranks_take_one_step_on_their_mean_gradient(cluster, tmp_path):
    code = """
        import os, sys
        import torch
        from sparsetable.distributed import ShardedTable
        from sparsetable.torch import Embedding, SparseOptimizer

        rank = int(os.environ["RANK"])
        os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        torch.distributed.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=2)
        table = ShardedTable.connect("common", trainer_id=rank)
        model = torch.nn.parallel.DistributedDataParallel(Embedding(table=table))
        for new in SparseOptimizer, lambda model: torch.optim.SGD(model.parameters(), 3):
            optimizer = new(model)
            (-model(torch.tensor([rank, 5])).sum()).backward()
            optimizer.step()
        torch.distributed.destroy_process_group()
    """
    variables = {"RAY_ADDRESS": cluster, "STORE": (tmp_path / "store").as_uri()}
    with ShardedTable(1, name="common", trainers=2, **COUNTING) as table:
        jobs = [partial(run_python, code, RANK=str(rank), **variables) for rank in range(2)]
        assert together(*jobs) == ["", ""]
        assert (table[[0, 1, 5]].ravel().tolist(), table.step) == ([2, 2, 4], 2)
