"""Tables as PyTorch layers. They stand in for nn.Embedding and nn.EmbeddingBag."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "sparsetable.torch needs PyTorch: pip install 'sparsetable[torch]'", name="torch"
    )

from sparsetable.torch.modules import Embedding, EmbeddingBag
from sparsetable.torch.optimizer import SparseOptimizer

__all__ = ["Embedding", "EmbeddingBag", "SparseOptimizer"]
