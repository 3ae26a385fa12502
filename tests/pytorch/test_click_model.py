import re
import runpy
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch

from tests.helpers import ROOT

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "click_model.py"))


@pytest.fixture
def run(run_example):
    return partial(run_example, EXAMPLE)


@pytest.mark.slow
def test_generated_clicks_are_learned_better_than_by_hashing_in_equal_memory(run):
    output = run()
    assert "generated" in output
    scores = np.array(re.findall(r"AUC (\S+)  log loss (\S+)", output), float)
    mean, table, *quantized, hashed = scores
    np.testing.assert_allclose(quantized, [table, table], atol=0.001)
    assert table[0] > hashed[0] > 0.7 > mean[0]
    assert table[1] < hashed[1] < mean[1]
    sizes = [int(size.replace(",", "")) for size in re.findall(r"(\S+) bytes", output)]
    assert sizes[-1] == pytest.approx(sizes[0], rel=1e-3)


def test_auc_counts_ordered_pairs_and_half_of_the_ties():
    scores, labels = torch.arange(50.0) % 7, (torch.arange(50) % 3 == 0).float()
    pairs = scores[labels == 1, None] - scores[labels == 0]
    assert EXAMPLE["auc"](scores, labels) == pytest.approx(float(pairs.sign().mean() + 1) / 2)


def test_a_file_as_people_save_it_gives_the_same_result(run, tmp_path):
    draws = np.random.default_rng(0).integers(0, 4, (300, 2))
    lines = [(int(c == 0), u / 2, ["", "NA", "Zürich", "007"][c]) for u, c in draws]
    (tmp_path / "clean").write_text("".join(f"{y},{u},{c}\n" for y, u, c in lines), "utf-8")
    messy = "".join(f'{u} ;"{c}"; {bool(y)};\r\n;;;\r\n' for y, u, c in lines)
    (tmp_path / "messy").write_text("price;city;clicked;\r\n\r\n" + messy, "utf-8-sig")
    output = run(tmp_path / "clean", "--no-header", "--epochs", 20)
    assert run(tmp_path / "messy", "--label", "clicked", "--epochs", 20) == output
    assert re.search("sparsetable +AUC 1.0000 .* 8 rows", output)  # a blank is not "NA"


def test_row_names_and_any_spelling_of_the_label_change_nothing(run, tmp_path):
    draws = np.random.default_rng(0).integers(0, 4, (100, 3))
    frame = pd.DataFrame(draws, columns=["CLICK", "site", "hour"]).assign(CLICK=draws[:, 1] // 3)
    header, lines = frame.to_csv().split("\n", 1)
    files = {
        "pandas": frame.to_csv(),
        "tabs": frame.to_csv(sep="\t"),
        "floats": frame.astype(float).to_csv(index=False),
        "R": f"{header[1:]}\n{lines}",
        "trailing": header[1:]
        + "\n"
        + frame.to_csv(header=False, index=False, lineterminator=",\n"),
        "exponents": frame.astype({"CLICK": float}).to_csv(index=False, float_format="%.0E"),
    }
    frame.to_csv(tmp_path / "clean", index=False)
    output = run(tmp_path / "clean")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        assert run(tmp_path / name) == output, name
    assert run(tmp_path / "R", "--label", "click") == output


def test_a_small_file_is_learned_about_as_well_as_by_logistic_regression(run, tmp_path):
    rng, sizes = np.random.default_rng(0), [3, 10, 30, 100, 1000] * 4
    ids = np.stack([rng.zipf(1.3, 2000) % size for size in sizes], axis=1)
    logits = sum(
        rng.normal(0, 0.4, size)[column] for size, column in zip(sizes, ids.T, strict=True)
    )
    labels = rng.logistic(size=2000) < logits - logits.mean() - 1.5
    np.savetxt(tmp_path / "clicks", np.column_stack([labels, ids]), "%d", ",")
    # Ridge regression by Newton's method, on one-hot columns and an intercept.
    x = pd.get_dummies(pd.DataFrame(ids).astype(str)).assign(one=10).to_numpy(float)
    seen, weights = x[:1600, (common := x[:1600].sum(axis=0) > 2)], np.zeros(common.sum())
    for _ in range(6):
        p = 1 / (1 + np.exp(-seen @ weights))
        curvature = (seen.T * p * (1 - p)) @ seen + np.eye(len(weights))
        weights -= np.linalg.solve(curvature, seen.T @ (p - labels[:1600]) + weights)
    peer = EXAMPLE["auc"](torch.tensor(x[1600:, common] @ weights), torch.tensor(labels[1600:]))
    ours = float(re.search(r"sparsetable +AUC (\S+)", run(tmp_path / "clicks", "--no-header"))[1])
    assert ours > peer - 0.02 > 0.6


def test_the_values_of_a_list_have_a_row_each(run, tmp_path):
    cells = ["drama|comedy", " comedy | drama|", "horror", "", "comedy", "horror|drama"]
    lines = [f"{int('comedy' in cell)},{cell}\n" for cell in cells] * 50
    (tmp_path / "films").write_text("clicked,genres\n" + "".join(lines))
    output = run(tmp_path / "films", "--list", "genres", "--epochs", 20)
    assert re.search("sparsetable +AUC 1.0000 .* 3 rows", output)
    with pytest.raises(SystemExit, match="--list 'genre' is none of its columns"):
        run(tmp_path / "films", "--list", "genre")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"y,a\n1,x\n\n2,x\n", "line 4 has the label '2'"),
        (b"a,y\nx,1\n", "--label"),
        (b"1,x\n0,x\n", "--no-header"),
        (b"y|a\n1|x\n", "--sep"),
        (b"y,a\n", "no samples"),
        (b"A title\ny,a\n1,x\n", "title above"),
        (b"A title,\ny,a\n1,x\n", "title above"),
        (b"Clicks, May\n\ny,a,b,c\n1,x,x,x\n", "title above"),
        (b"y,a\n" + b"1,x\n" * 9, "both labels"),
        ("y,a\n1,é\n".encode("cp1252"), "--encoding"),
    ],
)
def test_a_file_that_cannot_be_used_gets_the_cause(run, tmp_path, data, message):
    (tmp_path / "clicks").write_bytes(data)
    with pytest.raises(SystemExit, match=message):
        run(tmp_path / "clicks")
