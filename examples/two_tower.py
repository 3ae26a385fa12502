"""Take a retrieval model from a ratings file to a server.

A two-tower model learns which items each user likes. Every few steps the trainer publishes the
changed items as int8, and a replica follows. The user tower is frozen and runs in ONNX Runtime,
FAISS finds the nearest items, and their keys are turned back into the file's ids.

The file is read as in recommend.py, and every tenth line is held out.
"""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import onnxruntime
import torch
from numpy.typing import NDArray
from recommend import Ratings, file_options, load_ratings, positive
from torch import Tensor, nn

import sparsetable as st
import sparsetable.torch as stt

WIDTH, HISTORY, TOP = 32, 16, 10
PADDING = 0
PUBLISH_EVERY = 8  # steps


class UserTower(nn.Module):
    """A user's vector, from their own row and from those of the last items that they liked."""

    def __init__(self) -> None:
        super().__init__()
        features = {"user": st.Feature("user"), "history": st.Feature("history", mode="mean")}
        self.features = stt.EmbeddingBagCollection(
            {"user": WIDTH, "history": WIDTH}, features, padding_key=PADDING, missing="zeros"
        )
        self.mix = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, user: Tensor, history: Tensor) -> Any:
        return self.mix(self.features({"user": user, "history": history}))


def liked(ratings: Ratings, threshold: float) -> NDArray[np.int64]:
    """(user, item) for each rating that is at least `threshold`."""
    return ratings.keys[ratings.scores >= threshold]


def histories_of(pairs: NDArray[np.int64]) -> st.SparseTable:
    """Each user's last items, padded."""
    users, items = pairs[np.argsort(pairs[:, 0], kind="stable")].T
    ends = np.flatnonzero(np.append(users[1:] != users[:-1], True))
    places = ends[:, None] - np.arange(HISTORY)
    is_theirs = places > np.append(-1, ends[:-1])[:, None]
    table = st.SparseTable(HISTORY, dtype="int64")
    table.set(users[ends], np.where(is_theirs, items[places.clip(0)], PADDING))
    return table


def train(
    tower: UserTower, items: stt.Embedding, pairs: Any, histories: st.SparseTable, epochs: int
) -> Iterator[None]:
    """Tell each user's item from the others in the batch. Yields after each step."""
    optimizer = torch.optim.Adam([*tower.parameters(), *items.parameters()], lr=0.01)
    _, inverse, counts = np.unique(pairs[:, 1], return_inverse=True, return_counts=True)
    # A popular item is in more batches, and would be pushed away for that alone.
    log_counts = torch.from_numpy(np.log(counts, dtype=np.float32)[inverse])
    for epoch in range(1, epochs + 1):
        losses = []
        for batch in torch.split(torch.randperm(len(pairs)), 512):
            user, item = torch.from_numpy(pairs)[batch].T
            history = torch.from_numpy(histories[user])
            history[history == item[:, None]] = PADDING  # or the answer would be in the question
            scores = tower(user, history) @ items(item).T - log_counts[batch]
            loss = nn.functional.cross_entropy(scores, torch.arange(len(batch)))
            optimizer.zero_grad()
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            losses.append(loss.item())
            yield
        print(f"epoch {epoch}  loss {np.mean(losses):.3f}")


def export(tower: nn.Module, path: Path) -> None:
    example = torch.zeros(2, dtype=torch.int64), torch.zeros(2, HISTORY, dtype=torch.int64)
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(tower.eval(), example, dynamic_shapes=(batch, batch))
    torch.onnx.export(program, f=path, verbose=False)


def nearest(items: st.EmbeddingTable, vectors: Any, histories: Any) -> NDArray[np.int64]:
    """The keys of the best items for each vector, with those of its history last."""
    index = faiss.IndexFlatIP(WIDTH)
    index.add(items.values())
    keys = items.keys()[index.search(vectors, min(TOP + HISTORY, len(items)))[1]]
    return unseen_first(keys, histories)


def unseen_first(keys: Any, histories: Any) -> NDArray[np.int64]:
    is_seen = (keys[:, :, None] == histories[:, None]).any(axis=2)
    return np.take_along_axis(keys, is_seen.argsort(axis=1, kind="stable")[:, :TOP], axis=1)


def recall(found: Any, pairs: Any) -> str:
    return f"{(found == pairs[:, 1:]).any(axis=1).mean():.2%}"


def run(ratings: Ratings, epochs: int, folder: Path) -> None:
    threshold = float(np.median(ratings.scores))
    pairs, held_out = (liked(part, threshold) for part in ratings.split())
    if not len(pairs) or not len(held_out):
        raise SystemExit("too few ratings reach the median to train on some and hold out others")
    print(f"{len(pairs):,} liked items to train on, {len(held_out):,} held out")
    torch.manual_seed(0)
    tower, items, histories = UserTower(), stt.Embedding(WIDTH), histories_of(pairs)

    def publish() -> None:
        items.table.save(folder / "items", dtype="qint8", state=False, incremental=True)

    publish()
    replica, deltas = st.load(folder / "items"), 0  # as a server would, in a process of its own
    for _ in train(tower, items, pairs, histories, epochs):
        if items.table.step % PUBLISH_EVERY == 0:
            publish()
            replica.refresh()
            deltas += st.io.info(folder / "items")["deltas"] > 0
    publish()
    replica.refresh()
    print(f"the replica has {len(replica):,} items of step {replica.step}; it read {deltas} deltas")

    users = held_out[:, 0].copy()
    seen = histories.get(users, PADDING)
    keys, counts = np.unique(pairs[:, 1], return_counts=True)
    popular = np.tile(keys[np.argsort(-counts)[: TOP + HISTORY]], (len(users), 1))
    print(f"recall at {TOP}, most popular: {recall(unseen_first(popular, seen), held_out)}")
    for dtype in "float32", "qint8", "qint4":
        vectors = stt.freeze(tower, dtype=dtype)(torch.from_numpy(users), torch.from_numpy(seen))
        found = nearest(items.table.astype(dtype), vectors.detach().numpy(), seen)
        print(f"recall at {TOP}, {dtype}: {recall(found, held_out)}")

    export(stt.freeze(tower, dtype="qint8"), folder / "user_tower.onnx")
    session = onnxruntime.InferenceSession(folder / "user_tower.onnx")
    found = nearest(replica, session.run(None, {"user": users, "history": seen})[0], seen)
    print(f"recall at {TOP}, ONNX Runtime and the replica: {recall(found, held_out)}")

    # A hash cannot be undone, so a table remembers where each key's id is.
    ids, places = ratings.ids.ravel(), st.SparseTable((), dtype="int64")
    places.set(ratings.keys.ravel(), np.arange(len(ids)))
    print(f"for user {ids[places[users[0]]]}: {', '.join(map(str, ids[places[found[0]]]))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    file_options(parser)
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--out", type=Path, help="a new folder in which to keep what is served")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run(load_ratings(options), options.epochs, options.out or Path(scratch))


if __name__ == "__main__":
    main()
