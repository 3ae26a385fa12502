import re
import runpy
import subprocess
import sys
from functools import partial

import numpy as np
import pandas as pd
import pytest

from tests.helpers import ROOT, outside_data

RECOMMEND = runpy.run_path(str(ROOT / "examples" / "recommend.py"))


def run(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=250)


def scores(output):
    """The RMSE of the model, and of the mean."""
    return tuple(map(float, re.search(r"RMSE (\S+), against (\S+)", output).groups()))


@pytest.fixture
def main(run_example):
    return partial(run_example, RECOMMEND)


@pytest.fixture
def recommend(main, tmp_path):
    """Runs it on a file of this text, and returns its lines about the model."""

    def recommend(text, *arguments):
        (path := tmp_path / "ratings").write_bytes(text.encode() if type(text) is str else text)
        return [line for line in main(path, *arguments).splitlines()[:-1] if "served" not in line]

    return recommend


def test_the_demo_learns_generated_ratings_and_says_so(tmp_path):
    done = run("recommend.py", "--epochs", "3", "--plot", tmp_path / "curve.png")
    assert "generated" in done.stdout
    model, mean = scores(done.stdout)
    assert model < 0.7 * mean
    assert float(re.search(r"as qint8: (\S+)", done.stdout)[1]) == pytest.approx(model, abs=0.002)
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_real_ratings_are_learned_in_half_precision_too(main):
    path = outside_data("movietweetings/ratings_100K.dat")
    single, mean = scores(main(path))
    assert (single <= 1.60, mean) == (True, 1.898)
    for dtype in "float16", "bfloat16":
        assert scores(main(path, "--dtype", dtype))[0] == pytest.approx(single, abs=0.01)


def test_a_file_as_people_save_it_gives_the_same_result(recommend):
    draws = np.random.default_rng(0).integers(0, 3, (200, 2))
    lines = [(u, ["NA", "Amélie P", "007"][i], 1 + i + u / 2) for u, i in draws]
    clean = "".join(f"{u},{i},{r}\n" for u, i, r in lines)
    expected = recommend(clean)
    messy = "".join(f'{u} ;"{i}"; {r}0;1365029107\r\n;;\r\n' for u, i, r in lines)
    assert recommend("\ufeffuser;item;rating;time\r\n\r\n" + messy, "--header") == expected
    for text in [
        clean.replace(",", "\t"),
        clean.replace(",", "::"),
        clean.replace(",", ";").replace(".", ","),
        clean.replace("é", "e\N{COMBINING ACUTE ACCENT}", 20),
        clean.replace(" ", "\N{NO-BREAK SPACE}", 20),
        clean.replace("2", "\N{FULLWIDTH DIGIT TWO}", 20),
    ]:
        assert recommend(text) == expected, text[:50]
    assert recommend(clean.replace(",", "|"), "--sep", "|") == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("user,item,rating\n1,2,3\n", "line 1 .*--header"),
        ("1,2,3\n\n1,,3\n", "line 3 "),
        ("1;2;3\n1;2;1,234\n", "line 2 has the rating '1,234'"),
        ("1|2|3\n" * 20, "--sep"),
        ("Ratings\n" + "1,2,3\n" * 20, "title"),
        ("Ratings,,\n" + "1,2,3\n" * 20, "title"),
        ("", "is empty"),
        ("1,é,3\n".encode("cp1252") * 20, "--encoding"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_cannot_be_used_gets_the_cause(recommend, data, message):
    with pytest.raises(SystemExit, match=message):
        recommend(data)


@pytest.fixture
def ratings():
    user, item, noise = np.random.default_rng(0).integers(0, 40, (3, 1000))
    rating = user % 2 + item % 2 + noise % 5
    return pd.DataFrame({"userId": user, "movie_id": item, "Rating": rating, "time": noise})


def test_columns_are_found_by_name_and_row_numbers_are_left_out(recommend, ratings):
    expected = recommend(ratings.to_csv(header=False, index=False))
    unknown = ratings.set_axis(["wer", "was", "Note", "wann"], axis=1)
    for text in [
        ratings.to_csv(),
        ratings.to_csv(index_label=False),  # as R writes it
        ratings.reset_index(names="Unnamed: 0").to_csv(),
        ratings.reset_index(names="id").to_csv(index=False),
        ratings.iloc[:, ::-1].to_csv(index=False),
        ratings.iloc[:, [2, 0, 1]].rename(columns={"movie_id": "song"}).to_csv(),
        ratings.set_axis(range(4), axis=1).to_csv(),
        unknown.to_csv(),
        ratings.astype(float).to_csv(),
    ]:
        assert recommend(text, "--header") == expected, text[:50]
    for text, flags, columns in [
        (unknown.iloc[:, ::-1].to_csv(), ["--header"], ["wer", "was", "note"]),
        (ratings.to_csv(header=False), [], [2, 3, 4]),
    ]:
        with pytest.raises(SystemExit, match="Say which is which with --columns"):
            recommend(text, *flags)
        assert recommend(text, *flags, "--columns", *columns) == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [("1,2,good", "has the rating 'good'"), ("1,,3", "has no item"), ("1,2", "has no rating")],
)
def test_a_bad_line_after_a_header_gets_its_own_cause(recommend, line, message):
    with pytest.raises(SystemExit, match=f"line 4 {message}") as refusal:
        recommend(f"user,item,rating\n1,2,3\n\n{line}\n", "--header")
    assert "--header" not in str(refusal.value)


def test_training_ends_at_its_best_epoch_whatever_the_held_out_ratings_are(recommend, ratings):
    def train(epochs):
        flags = "--header", "--batch", 16, "--lr", 0.3, "--epochs", epochs
        return recommend(ratings.to_csv(), *flags)

    *choice, result = train(20)
    curve = [float(line.split()[-1]) for line in choice if "validation" in line]
    best = int(choice[-1].split()[1])
    assert curve[best - 1] == min(curve) < curve[-1] and train(best)[-1] == result
    ratings.loc[9::10, "Rating"] = 0
    assert train(20)[:-1] == choice


@pytest.mark.slow
def test_the_two_tower_model_is_served_as_it_was_trained(tmp_path):
    for name in "torch", "faiss", "onnxruntime", "onnxscript":
        pytest.importorskip(name)
    rng = np.random.default_rng(0)  # each user likes the films of one of 20 kinds
    pairs = zip(rng.integers(0, 400, 8000), rng.integers(0, 15, 8000), strict=True)
    lines = [f"user {user},film {user % 20}/{film},5\n" for user, film in pairs]
    (tmp_path / "ratings").write_text("".join(lines))
    done = run("two_tower.py", tmp_path / "ratings", "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr
    recall = {name: float(r) for name, r in re.findall(r"at 10, (.*): (\S+)%", done.stdout)}
    assert recall["ONNX Runtime and the replica"] == pytest.approx(recall["qint8"], abs=0.3)
    assert recall["qint4"] > 0.9 * recall["float32"] > 5 * recall["most popular"]
    assert int(re.search(r"read (\d+) deltas", done.stdout)[1]) > 0
    user, kind = re.search(r"for user user (\d+): film (\d+)/", done.stdout).groups()
    assert int(user) % 20 == int(kind)
    assert (tmp_path / "out" / "user_tower.onnx").exists()


@pytest.mark.slow
def test_the_online_trainer_resumes_and_the_server_follows():
    done = run("online.py", "--steps", "400")
    assert done.returncode == 0, done.stderr
    first, second = map(int, re.findall(r"starts at offset (\d+)", done.stdout))
    assert first == 0 < second
    assert float(re.search(r"offset  400, .* rows, (\S+)% right", done.stdout)[1]) > 65
    assert "never stopped: True" in done.stdout
