"""Tables as PyTorch layers. They stand in for nn.Embedding and nn.EmbeddingBag."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "sparsetable.torch needs PyTorch: pip install 'sparsetable[torch]'", name="torch"
    )

from sparsetable.torch import _following, _wrappers
from sparsetable.torch._planner import LoadPlanner
from sparsetable.torch.checkpoints import load, save
from sparsetable.torch.collection import EmbeddingBagCollection
from sparsetable.torch.freezing import freeze
from sparsetable.torch.modules import Embedding, EmbeddingBag
from sparsetable.torch.optimizer import SparseOptimizer
from sparsetable.torch.sharding import shard

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "LoadPlanner",
    "SparseOptimizer",
    "freeze",
    "load",
    "save",
    "shard",
]

_following.install_hooks()
_wrappers.install_hooks()
