"""How a process comes to be in a cluster. A test that starts one has a new interpreter."""

import re
import sys

import pytest

from tests.helpers import ROOT, run_python


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of sockets")
def test_a_cluster_that_the_library_starts_keeps_to_loopback(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    code = """
        import ipaddress, os, pathlib, threading

        import ray  # first, so that it has read its defaults
        import psutil  # which Ray brings

        from sparsetable.distributed import ShardedTable

        home = os.environ["HOME"]
        table = ShardedTable(2, shards=1)
        assert os.environ["HOME"] == home
        assert pathlib.Path(home, ".ray", "auth_token").exists()
        processes = psutil.Process().children(recursive=True)
        sockets = [s for p in [psutil.Process(), *processes] for s in p.net_connections()]
        ends = {ipaddress.ip_address(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end}
        assert ends and all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in ends), ends
        # Without this file, that process would ask cloud metadata addresses who it is.
        (head,) = [p for p in processes if any("dashboard.py" in word for word in p.cmdline())]
        assert pathlib.Path(head.environ()["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"

        def refusal(call=table.__len__):
            try:
                call()
            except RuntimeError as error:
                print(error, flush=True)

        fetch, parent, go = table._backend._fetch, os.getpid(), threading.Event()
        table._backend._fetch = lambda *a: (os.getpid() != parent or go.wait()) and fetch(*a)
        running = table.prefetch([1])
        if os.fork() == 0:
            refusal()
            refusal(lambda: table.set(1, 0))
            refusal(lambda: running.result(30))
            os._exit(0)
        os.wait()
        go.set()
        running.result()
        ray.shutdown()
        refusal()
        table.close()
        assert not ray.is_initialized()
    """
    printed = run_python(code, HOME=str(tmp_path), RAY_ADDRESS="")
    assert printed.count("after a fork") == 3
    assert "Ray was shut down" in printed


def test_shards_go_to_the_nodes_in_epmap_or_else_to_different_ones(tmp_path):
    code = """
        import ray
        from ray._private.node import Node
        from ray._private.parameter import RayParams

        from sparsetable.distributed import ShardedTable, _cluster
        from tests.distributed.common import on_shard

        def nodes(**options):
            with ShardedTable(2, **options) as table:
                ask = lambda shard: ray.get_runtime_context().get_node_id()
                return [on_shard(table, shard, ask) for shard in range(table.shards)]

        address = _cluster.join(None, 60, may_start=True)
        with _cluster._on_loopback():
            small = {"num_cpus": 1, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
            second = Node(RayParams(gcs_address=address, node_ip_address="127.0.0.1", **small))
        try:
            both = [ray.get_runtime_context().get_node_id(), second.node_id]
            epmap = [both[i] for i in (1, 1, 0, 1)]
            assert nodes(epmap=epmap) == epmap
            assert sorted(nodes(shards=2)) == sorted(both)
        finally:
            second.kill_all_processes(check_alive=False, allow_graceful=True)
    """
    run_python(code, HOME=str(tmp_path), RAY_ADDRESS="")


@pytest.mark.parametrize("how", ["start", "start in a thread", "connect"])
def test_a_sigterm_handler_that_was_set_first_stays(how, tmp_path, request):
    code = f"""
        import signal
        from concurrent.futures import ThreadPoolExecutor

        import ray
        from sparsetable.distributed import ShardedTable

        signal.signal(signal.SIGTERM, lambda *_: print("handled"))
        make = lambda: ShardedTable(2, shards=1)
        pool = ThreadPoolExecutor()
        table = pool.submit(make).result() if "thread" in {how!r} else make()
        signal.raise_signal(signal.SIGTERM)
        table.close()
        ray.shutdown()
        signal.raise_signal(signal.SIGTERM)
    """
    address = request.getfixturevalue("cluster") if how == "connect" else ""
    assert run_python(code, HOME=str(tmp_path), RAY_ADDRESS=address).count("handled") == 2


def test_ray_still_has_the_private_names_that_are_used(cluster, monkeypatch):
    from ray._private import ray_constants

    from sparsetable.distributed import _ray_private

    _ray_private.kv_put("tests", "key", "value")
    assert (_ray_private.kv_get("tests", "key"), _ray_private.kv_get("", "key")) == (b"value", None)
    _ray_private.kv_delete("tests", "key")
    assert _ray_private.kv_get("tests", "key") is None
    monkeypatch.setenv("RAY_ADDRESS", cluster)
    assert _ray_private.auto_address() == cluster
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with _ray_private.single_machine():
        assert ray_constants.ENABLE_RAY_CLUSTER is False
    assert ray_constants.ENABLE_RAY_CLUSTER is True


def test_private_names_of_ray_have_one_home_and_mocks_have_none():
    sources = {path: path.read_text("utf-8") for path in (ROOT / "sparsetable").rglob("*.py")}
    private = r"\bray\._|internal_kv"
    users = [path.name for path, text in sources.items() if re.search(private, text)]
    assert users == ["_ray_private.py"]
    assert [path for path, text in sources.items() if "unittest" in text] == []


def test_connect_and_bad_settings_start_no_cluster():
    code = """
        import socket

        import pytest, ray
        from sparsetable.distributed import ShardedTable

        with pytest.raises(ConnectionError, match="in no Ray cluster"):
            ShardedTable.connect("items")
        with pytest.raises(ValueError, match="host:port"):
            ShardedTable.connect("items", address="local")
        with socket.socket() as deaf, pytest.raises(ConnectionError, match="cluster answers"):
            deaf.bind(("127.0.0.1", 0))
            ShardedTable.connect("items", address=f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(ValueError, match="dim"):
            ShardedTable(0)
        print(ray.is_initialized())
    """
    assert run_python(code, RAY_ADDRESS="") == "False\n"


def test_without_ray_the_error_says_what_to_install():
    code = """
        import sys

        sys.modules["ray"] = None
        try:
            import sparsetable.distributed
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "sparsetable[ray]" in run_python(code)
