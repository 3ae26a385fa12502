"""Under Lightning, Accelerate and Transformers the layers give nn.Embedding's results."""

import pytest
import torch

for package in "lightning", "accelerate", "transformers":
    pytest.importorskip(package)

import transformers  # noqa: E402
from accelerate import init_empty_weights  # noqa: E402
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging  # noqa: E402
from safetensors.torch import load_file, load_model, save_model  # noqa: E402

from sparsetable.torch import Embedding  # noqa: E402
from tests.pytorch import frameworks  # noqa: E402
from tests.pytorch.ranks import on_two_ranks  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.mark.parametrize("name", frameworks.SCENARIOS)
def test_a_scenario_gives_torchs_result(name, tmp_path):
    frameworks.assert_as_torchs(name, frameworks.run(name, tmp_path))


# DDP does not average a dense parameter that is thawed after it has wrapped the model.
ON_RANKS = [name for name in frameworks.SCENARIOS if "thawed" not in name]


def run_all(rank, folder):
    return {name: frameworks.run(name, folder) for name in ON_RANKS}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(run_all, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", ON_RANKS)
def test_a_scenario_gives_torchs_result_on_two_ranks(name, ranks):
    frameworks.assert_as_torchs(name, ranks[0][name])
    torch.testing.assert_close(ranks[0][name], ranks[1][name], rtol=0, atol=0)


@pytest.mark.parametrize("kind", frameworks.OURS)
@pytest.mark.parametrize("average", [WeightAveraging, lambda: StochasticWeightAveraging(0.01, 1)])
def test_an_average_that_lacks_the_rows_is_never_put_in_the_model(average, kind, tmp_path):
    options = {"callbacks": [average()], "epochs": 3, "limit_val_batches": 0}
    trainer = frameworks.lit_trainer(tmp_path, **options)
    with pytest.raises(RuntimeError, match="rows are not parameters"):
        trainer.fit(frameworks.Lit(kind), frameworks.DataLoader(frameworks.samples(), batch_size=2))


class Pretrained(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self, config, seed=1):
        super().__init__(config)
        self.net = frameworks.Scorer("plain", seed)
        self.post_init()

    def forward(self, ids, labels):
        return self.net(ids, labels)

    def result(self):
        return self.net.result()


@pytest.mark.parametrize("shard_size", ["1GB", 200])
def test_a_pretrained_model_loads_from_its_files(shard_size, tmp_path):
    model = Pretrained(transformers.PreTrainedConfig(), seed=0)
    trained = frameworks.trainer("plain", tmp_path / "run", new_model=lambda *_: model)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    with pytest.raises(RuntimeError, match=r"from its config.*load_state_dict"):
        Pretrained.from_pretrained(tmp_path)
    files = list(tmp_path.glob("*.safetensors"))
    assert (len(files) > 1) == (shard_size == 200)
    fresh = Pretrained(transformers.PreTrainedConfig.from_pretrained(tmp_path))
    fresh.load_state_dict({k: v for file in files for k, v in load_file(file).items()})
    assert torch.equal(fresh.result(), trained)


def test_safetensors_keeps_one_copy_of_a_shared_table(tmp_path):
    def new():
        layer = Embedding(2)
        return torch.nn.ModuleList([layer, Embedding(table=layer.table)])

    model, fresh = new(), new()
    model[0].table.insert([1, 2])
    save_model(model, tmp_path / "model.safetensors")
    load_model(fresh, tmp_path / "model.safetensors")
    assert torch.equal(fresh[1]([1, 2]), model[0]([1, 2]))
    assert len(fresh[1].table) == 2


def test_a_model_that_accelerate_built_empty_loads():
    with init_empty_weights():
        model = frameworks.Scorer("plain", 1)
    model.load_state_dict((source := frameworks.Scorer("plain")).state_dict(), assign=True)
    assert torch.equal(model.result(), source.result())
