"""Train a DeepFM click model on raw categorical columns, with no vocabulary pass.

The file has a header, a label column of 0 and 1, and any other columns: text, numbers or blanks,
each value a category. A column that --list names holds several, such as "drama|comedy". Each column
has a table of its own. The last fifth is held out. The same model then trains with the hashing
trick, in as much memory as the tables took. With no file, it makes up clicks.

A value's text and its column's place draw its first row. So another spelling of a whole column, or
another order of columns, changes the result as another seed would.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from delimited import NO_TITLE, SEP_HELP, exit_if_unusable, reader, tidy
from torch import Tensor, nn
from tqdm import tqdm

import sparsetable as st
from sparsetable.torch import EmbeddingBagCollection, SparseOptimizer

WORDS = {"false": 0, "true": 1, "no": 0, "yes": 1}
FIRST_STD, DENSE_LR = 0.01, 1e-3
STEPS = 100  # in an epoch, for which a small file gets small batches


class Bags(NamedTuple):
    """Sample i has keys[offsets[i]:offsets[i + 1]]."""

    keys: Tensor
    offsets: Tensor

    def at(self, index: Tensor) -> "Bags":
        starts, lengths = self.offsets[index], self.offsets[index + 1] - self.offsets[index]
        offsets = nn.functional.pad(lengths.cumsum(0), (1, 0))
        shifts = (starts - offsets[:-1]).repeat_interleave(lengths)
        return Bags(self.keys[shifts + torch.arange(len(shifts))], offsets)


Features = dict[str, Bags]


class Clicks(NamedTuple):
    features: Features
    labels: Tensor

    def at(self, index: Tensor) -> "Clicks":
        return Clicks({n: bags.at(index) for n, bags in self.features.items()}, self.labels[index])

    def split(self) -> "tuple[Clicks, Clicks]":
        """For training, and held out."""
        samples, cut = torch.arange(len(self.labels)), len(self.labels) * 4 // 5
        return self.at(samples[:cut]), self.at(samples[cut:])


def to_bags(column: pd.Series, salt: int) -> Bags:
    keys = st.hash_keys(column, salt=salt)
    if isinstance(keys, st.LoDTensor):  # the column holds lists
        return Bags(torch.tensor(keys.data), torch.tensor(keys.lod[0]))
    return Bags(torch.from_numpy(keys), torch.arange(len(keys) + 1))


def to_clicks(frame: pd.DataFrame, labels: np.ndarray) -> Clicks:
    # The salts are for the hashing trick, whose columns share their rows.
    features = {str(at): to_bags(frame[name], at) for at, name in enumerate(frame)}
    return Clicks(features, torch.tensor(labels, dtype=torch.float32))


def read_cells(path: str, sep: str | None, header: bool, encoding: str) -> pd.DataFrame:
    """All lines and columns that are not blank, as text, but for row numbers that have no name."""
    read = reader(path, sep, encoding, columns=2)
    head = read(nrows=1)
    is_longer = header and not isinstance(head.index, pd.RangeIndex)
    # A blank is a category, and so is "NA". Blank lines are kept so that the index counts lines.
    frame = read(names=range(head.shape[1] + is_longer), na_filter=False, skip_blank_lines=False)
    frame = tidy(frame)
    if is_longer and (frame.iloc[:, -1] != "").any():  # R gives its row names no heading
        frame.iloc[0] = frame.iloc[0].shift(fill_value="")
    if header and len(frame) and frame.iat[0, 0] in ("", "Unnamed: 0") and frame[0][1:].is_unique:
        frame = frame.drop(columns=0)
    return frame.loc[:, (frame != "").any(axis=0)]


def read_clicks(path: str, options: argparse.Namespace) -> Clicks:
    """Raises ValueError, naming the line, for anything that is not a sample."""
    label, header = options.label, not options.no_header
    frame = read_cells(path, options.sep, header, options.encoding)
    if frame.shape[1] < 2:
        raise ValueError("it needs a column of labels and one of features that are not blank")
    names = [*frame.iloc[0]] if header else [str(number + 1) for number in frame.columns]

    def find(option: str, name: str) -> int:
        alike = [each for each in names if each.casefold() == name.casefold()]
        if not alike:
            remedy = NO_TITLE if "" in names else ""
            raise ValueError(f"{option} {name!r} is none of its columns: {names}. {remedy}".strip())
        return int(frame.columns[names.index(name if name in alike else alike[0])])

    column = frame.columns[0] if label is None else find("--label", label)
    lists = {find("--list", name) for name in options.list}
    labels = frame[column].map({text: to_label(text) for text in frame[column].unique()})
    if header and pd.notna(labels.iloc[0]):
        raise ValueError("its first line is a sample, not the columns' names; pass --no-header")
    frame, labels = frame.iloc[int(header) :], labels.iloc[int(header) :]
    if frame.empty:
        raise ValueError("it has a header, and no samples")
    if labels.isna().any():
        line = labels.isna().idxmax()
        raise ValueError(
            f"line {line + 1} has the label {frame.at[line, column]!r}, not 0 or 1. "
            f"Mend that line, or name the labels' column with --label. {NO_TITLE}"
        )
    for at in lists:
        frame[at] = frame[at].map(lambda cell: split_list(cell, options.list_sep))
    clicks = to_clicks(frame.drop(columns=column), labels.to_numpy())
    if any(not 0 < part.labels.mean() < 1 for part in clicks.split()):
        raise ValueError("its first four fifths and its last fifth must each have both labels")
    return clicks


def to_label(text: str) -> float:
    """0 or 1, however it is spelled; or else NaN."""
    try:
        number = float(WORDS.get(text.lower(), text.replace(",", ".")))
    except ValueError:
        return np.nan
    return number if number in (0, 1) else np.nan


def split_list(cell: str, sep: str) -> list[str]:
    return [value.strip() for value in cell.split(sep) if value.strip()]


def generate_clicks(count: int = 400_000) -> Clicks:
    rng = np.random.default_rng(0)
    sizes = {"user": 40_000, "item": 10_000, "site": 500, "hour": 24}
    ids = {name: (size * rng.random(count) ** 3).astype(int) for name, size in sizes.items()}
    traits = {name: rng.normal(0, 0.8, (size, 3))[ids[name]] for name, size in sizes.items()}
    logits = sum(each[:, 0] for each in traits.values()) - 1
    logits += (traits["user"] * traits["item"])[:, 1:].sum(axis=1)
    tags = [rng.integers(0, 2_000, n) for n in rng.integers(0, 5, sizes["item"])]  # of each item
    appeal = rng.normal(0, 0.8, 2_000)
    logits += np.array([appeal[own].sum() / max(len(own), 1) for own in tags])[ids["item"]]
    frame = pd.DataFrame(ids)
    frame["tags"] = pd.Series(tags).to_numpy()[ids["item"]]
    frame["site"] = frame["site"].map(lambda site: f"site-{site}.example" if site else "")
    return to_clicks(frame, rng.logistic(size=count) < logits)


class DeepFM(nn.Module):
    """Guo et al., 2017. A row is a feature's own weight, and then its factors."""

    def __init__(self, embedding: nn.Module, columns: int, factors: int, prior: float) -> None:
        super().__init__()
        # The mean's logit. Without it the first steps only teach the common values that mean.
        self.embedding, self.prior = embedding, prior
        self.deep = nn.Sequential(nn.Linear(columns * factors, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, features: Features) -> Tensor:
        rows: Tensor = self.embedding(features).unflatten(1, (len(features), -1))
        weights, factors = rows[..., 0], rows[..., 1:]
        pairs = (factors.sum(1).square() - factors.square().sum(1)).sum(1) / 2
        deep: Tensor = self.deep(factors.flatten(1)).squeeze(1)
        return self.prior + weights.sum(1) + pairs + deep


class HashingTrick(nn.Module):
    """A fixed number of rows, which keys share by chance."""

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.rows = rows
        self.pool = nn.EmbeddingBag(rows, width, mode="mean", sparse=True, include_last_offset=True)
        nn.init.normal_(self.pool.weight, std=FIRST_STD)

    def forward(self, features: Features) -> Tensor:
        return torch.cat([self.pool(keys % self.rows, ends) for keys, ends in features.values()], 1)


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a click is scored above a sample without one; a tie counts half."""
    ranks, clicked = pd.Series(scores.numpy()).rank().to_numpy(), labels.numpy() == 1
    return float((ranks[clicked].mean() - (clicked.sum() + 1) / 2) / (~clicked).sum())


def train(
    model: nn.Module,
    optimizers: list[torch.optim.Optimizer],
    clicks: Clicks,
    options: argparse.Namespace,
) -> None:
    shuffler = torch.Generator().manual_seed(0)
    for epoch in range(1, options.epochs + 1):
        batches = torch.randperm(len(clicks.labels), generator=shuffler).split(options.batch)  # type: ignore[no-untyped-call]
        for index in tqdm(batches, f"epoch {epoch}", leave=False, delay=0.5, disable=None):
            batch = clicks.at(index)
            model.zero_grad()
            logits = model(batch.features)
            loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels)
            loss.backward()  # type: ignore[no-untyped-call]
            for optimizer in optimizers:
                optimizer.step()


@torch.no_grad()
def report(name: str, model: Callable[[Features], Tensor], test: Clicks, size: str = "") -> None:
    batches = torch.split(torch.arange(len(test.labels)), 65_536)
    logits = torch.cat([model(test.at(index).features) for index in batches])
    loss = nn.functional.binary_cross_entropy_with_logits(logits, test.labels)
    print(f"{name:16}AUC {auc(logits, test.labels):.4f}  log loss {loss:.4f}  {size}".rstrip())


def compare(clicks: Clicks, options: argparse.Namespace) -> None:
    (seen, test), width = clicks.split(), 1 + options.factors
    print(f"{len(seen.labels):,} samples to train on, {len(test.labels):,} held out")
    mean = seen.labels.mean().logit()
    report("the mean", lambda features: mean.expand(len(features["0"].offsets) - 1), test)

    def new_model(embedding: nn.Module) -> tuple[DeepFM, torch.optim.Optimizer]:
        torch.manual_seed(0)
        model = DeepFM(embedding, len(clicks.features), options.factors, float(mean))
        return model, torch.optim.Adam(model.deep.parameters(), DENSE_LR)

    options.batch = options.batch or min(max(len(seen.labels) // STEPS, 16), 1024)
    # One sample's gradient is up to 1 / batch. Starting from its square damps a rare value's steps.
    adagrad = {"lr": options.lr, "initial_accumulator_value": options.batch**-2}
    embedding = EmbeddingBagCollection(
        dict.fromkeys(clicks.features, width),
        {name: st.Feature(name, mode="mean") for name in clicks.features},
        optimizer=st.optim.Adagrad(**adagrad),
        init=st.init.Normal(std=FIRST_STD),
        seed=0,
    )
    model, dense = new_model(embedding)
    train(model, [SparseOptimizer(model, dense=dense)], seen, options)
    for table in embedding.tables.values():
        table.shrink()
    rows, nbytes = sum(map(len, embedding.tables.values())), embedding.tables.nbytes
    report("sparsetable", model, test, f"{rows:,} rows in {nbytes:,} bytes")
    for dtype in "qint8", "qint4":
        model.embedding = small = EmbeddingBagCollection(embedding.tables.astype(dtype))
        report(f"  as {dtype}", model, test, f"{small.tables.nbytes:,} bytes")

    row_bytes = 2 * 4 * width  # float32 values, and Adagrad's sums
    hashed = HashingTrick(rows := nbytes // row_bytes, width)
    model, dense = new_model(hashed)
    with torch.sparse.check_sparse_tensor_invariants(False):  # type: ignore[no-untyped-call]
        train(model, [dense, torch.optim.Adagrad(hashed.parameters(), **adagrad)], seen, options)
    report("hashing trick", model, test, f"{rows:,} rows in {rows * row_bytes:,} bytes")


def load_clicks(options: argparse.Namespace) -> Clicks:
    if options.file is None:
        print("No file was given, so these clicks are generated.")
        return generate_clicks()
    with exit_if_unusable(options.file, options.encoding):
        return read_clicks(options.file, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="a CSV file")
    parser.add_argument("--label", help="its column's name (number, with --no-header); the first")
    parser.add_argument("--list", action="append", default=[], help="a column that holds lists")
    parser.add_argument("--list-sep", default="|", help="what separates a list's values")
    parser.add_argument("--no-header", action="store_true", help="the first line is a sample")
    parser.add_argument("--sep", help=SEP_HELP)
    parser.add_argument("--encoding", default="utf-8")
    parser.add_argument("--factors", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch", type=int, help="1,024, or less for a small file")
    parser.add_argument("--lr", type=float, default=0.05, help="of the rows")
    options = parser.parse_args()
    numbers = options.factors, options.epochs, options.batch, options.lr
    if any(number is not None and number <= 0 for number in numbers):
        parser.error("--factors, --epochs, --batch and --lr must be above 0")
    compare(load_clicks(options), options)


if __name__ == "__main__":
    main()
