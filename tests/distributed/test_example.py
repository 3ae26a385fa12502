import pytest

from tests.test_examples import run, scores


def test_two_trainers_on_two_shards_learn_what_one_process_does(cluster, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster)
    done = run("sharded.py", "--epochs", "2")
    assert done.returncode == 0, done.stderr
    assert "on 2 shards" in done.stdout
    model, mean = scores(done.stdout)
    alone = scores(run("recommend.py", "--epochs", "2").stdout)
    assert (model, mean) == pytest.approx(alone, abs=0.002)
    assert model < 0.8 * mean
