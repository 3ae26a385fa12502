import re
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import ROOT, outside_data


def run(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=250)


def rmse(*arguments):
    """(the model's, the mean's)"""
    done = run("recommend.py", *arguments)
    assert done.returncode == 0, done.stderr
    return tuple(map(float, re.search(r"RMSE (\S+), against (\S+)", done.stdout).groups()))


def test_the_demo_learns_generated_ratings_and_says_so(tmp_path):
    done = run("recommend.py", "--epochs", "3", "--plot", tmp_path / "curve.png")
    assert "generated" in done.stdout
    model, mean = map(float, re.search(r"RMSE (\S+), against (\S+)", done.stdout).groups())
    assert model < 0.7 * mean
    assert float(re.search(r"as qint8: (\S+)", done.stdout)[1]) == pytest.approx(model, abs=0.002)
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_real_ratings_are_learned_in_half_precision_too():
    arguments = outside_data("movietweetings/ratings_100K.dat"), "--sep", "::"
    single, mean = rmse(*arguments)
    assert (single <= 1.60, mean) == (True, 1.898)
    for dtype in "float16", "bfloat16":
        assert rmse(*arguments, "--dtype", dtype)[0] == pytest.approx(single, abs=0.01)


def test_a_file_as_people_save_it_gives_the_same_result(tmp_path):
    rng = np.random.default_rng(0)
    lines = [
        (u, ["NA", "Amélie", "007"][i], 1 + i + u % 3) for u, i in rng.integers(0, 3, (200, 2))
    ]
    (tmp_path / "clean").write_text("".join(f"{u},{i},{r}\n" for u, i, r in lines), "utf-8")
    messy = "".join(f'{u} ;"{i}"; {r}.0;1365029107\r\n;;\r\n' for u, i, r in lines)
    (tmp_path / "messy").write_text("user;item;rating;time\r\n\r\n" + messy, "utf-8-sig")
    assert rmse(tmp_path / "messy", "--sep", ";", "--header") == rmse(tmp_path / "clean")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"user,item,rating\n1,2,3\n", "line 1 .*--header"),
        (b"1,2,3\n\n1,,3\n", "line 3 "),
        (b"1;2;3\n" * 20, "--sep"),
        ("1,é,3\n".encode("cp1252") * 20, "--encoding"),
    ],
)
def test_a_file_that_cannot_be_used_gets_the_cause(tmp_path, data, message):
    (tmp_path / "ratings").write_bytes(data)
    done = run("recommend.py", tmp_path / "ratings")
    assert done.returncode == 1
    assert re.search(message, done.stderr)
    assert "Traceback" not in done.stderr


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


def test_the_online_trainer_resumes_and_the_server_follows():
    done = run("online.py", "--steps", "400")
    assert done.returncode == 0, done.stderr
    first, second = map(int, re.findall(r"starts at offset (\d+)", done.stdout))
    assert first == 0 < second
    assert float(re.search(r"offset  400, .* rows, (\S+)% right", done.stdout)[1]) > 65
    assert "never stopped: True" in done.stdout
