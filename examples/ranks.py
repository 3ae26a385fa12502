"""Train a ratings model whose table is divided among the ranks of torchrun.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/ranks.py --checkpoint run

Each rank takes its part of every batch. With --checkpoint, a run goes on from the last epoch that
was saved, on any number of ranks.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from recommend import Ratings, file_options, load_ratings, positive, rmse
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import sparsetable as st
from sparsetable.torch import Embedding, SparseOptimizer, load, save, shard


class Model(nn.Module):
    """Matrix factorisation. A row is a bias and 16 factors."""

    def __init__(self, mean: float) -> None:
        super().__init__()
        self.rows = Embedding(17, optimizer=st.optim.Adagrad(0.1), seed=0)
        self.mean = nn.Parameter(torch.tensor(mean))

    def forward(self, keys: Tensor) -> Tensor:
        user, item = self.rows(keys).unbind(1)
        scores: Tensor = self.mean + user[:, 0] + item[:, 0] + (user * item)[:, 1:].sum(1)
        return scores


def squared_error(model: nn.Module, ratings: Ratings) -> Tensor:
    """Of this rank's part of the ratings, which may be empty."""
    own = ratings.at(slice(dist.get_rank(), None, dist.get_world_size()))
    errors: Tensor = model(torch.tensor(own.keys)) - torch.tensor(own.scores)
    return errors.square().sum()


def train(options: argparse.Namespace) -> None:
    ratings, test = load_ratings(options).split()
    mean = float(ratings.scores.mean())
    inner = shard(Model(mean))
    model = DistributedDataParallel(inner)
    optimizer = SparseOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.01))
    is_resuming = options.checkpoint and (options.checkpoint / "manifest.json").exists()
    done = load(options.checkpoint, model, optimizer) if is_resuming else 0

    for epoch in range(done + 1, options.epochs + 1):
        order = torch.randperm(len(ratings.scores), generator=torch.manual_seed(epoch))
        for batch in order.split(options.batch):  # type: ignore[no-untyped-call]
            optimizer.zero_grad()
            # The ranks' gradients are averaged, so this is the mean over the whole batch.
            loss = squared_error(model, ratings.at(batch.numpy())) * dist.get_world_size()
            (loss / len(batch)).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
        with torch.no_grad():  # on every rank, since each has rows that the others need
            dist.all_reduce(error := squared_error(model, test))
        if options.checkpoint:
            save(options.checkpoint, model, optimizer, incremental=True, metadata=epoch)
        if dist.get_rank() == 0:
            score, baseline = (error / len(test.scores)).sqrt(), rmse(mean, test)
            print(f"epoch {epoch:2}  RMSE {score:.3f}, against {baseline:.3f} for the mean")
    print(f"rank {dist.get_rank()} holds {len(inner.rows.table):,} rows")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    file_options(parser)
    parser.add_argument("--epochs", type=positive, default=5)
    parser.add_argument("--batch", type=positive, default=4096, help="for all ranks together")
    parser.add_argument("--checkpoint", type=Path, help="a folder that all ranks see")
    options = parser.parse_args()
    dist.init_process_group("gloo")
    try:
        train(options)
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
