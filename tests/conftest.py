import os
import secrets
import signal

import pytest
from hypothesis import HealthCheck, settings

import sparsetable as st

pytest_plugins = ["pytester", "tests.suites"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Or an S3 client without keys would ask a cloud's metadata address. Ray's workers inherit this.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


@pytest.fixture
def threads():
    """st.set_num_threads, undone afterwards."""
    before = st.get_num_threads()
    yield st.set_num_threads
    st.set_num_threads(before)


@pytest.fixture
def spill(tmp_path_factory, monkeypatch):
    """A spill folder, whose logs are compacted and start new files after a few rows."""
    monkeypatch.setattr("sparsetable._store.spill.log.SEGMENT_BYTES", 16 << 10)
    monkeypatch.setattr("sparsetable._store.spill.backing.SLACK_BYTES", 1 << 10)
    monkeypatch.setattr("sparsetable._store.spill.backing.LEAST_PASS_BYTES", 1 << 10)
    return tmp_path_factory.mktemp("spill")


@pytest.fixture(scope="session")
def s3():
    """Puts s3://bucket on a server that listens on loopback only."""
    from tests.checkpoints.stores import s3_server

    with s3_server():
        yield


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The address of a Ray cluster that is started as the library starts one: on loopback only."""
    ray = pytest.importorskip("ray")
    from sparsetable.distributed import _cluster

    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))  # so none is written to the home
        yield _cluster.join(None, 60, may_start=True)
        ray.shutdown()


@pytest.fixture(scope="session")
def idle_actors(cluster):
    return []


@pytest.fixture
def new_sharded(cluster, idle_actors, monkeypatch):
    """Makes a ShardedTable on actors that earlier tests have used, since new ones start slowly."""
    import ray

    from sparsetable.distributed import ShardedTable, _actors

    in_use = {}

    def start(spec, shard):
        name = spec.table_names[shard]
        arguments = spec.id, name, spec.trainers, spec.threads
        if idle_actors:
            in_use[name] = idle_actors.pop()
            ray.get(in_use[name].__ray_call__.remote(lambda shard: shard.__init__(*arguments)))
        else:
            in_use[name] = _actors._RemoteShard.options(num_cpus=0).remote(*arguments)
        return in_use[name]

    def stop(actor):
        idle_actors.extend(in_use.pop(name) for name in list(in_use) if in_use[name] == actor)

    monkeypatch.setattr(_actors, "_start", start)
    monkeypatch.setattr(_actors, "_stop", stop)
    monkeypatch.setattr(_actors, "_named", lambda name, namespace: in_use.get(name))
    yield ShardedTable
    idle_actors.extend(in_use.values())


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Runs what runpy made of an example in this process, and returns what it printed."""

    def run(example, *arguments):
        monkeypatch.setattr("sys.argv", [example["__file__"], *map(str, arguments)])
        example["main"]()
        return capsys.readouterr().out

    return run
