"""CPU quotas, in trees of files that are laid out as each kind of host has them."""

import pytest

from sparsetable._store.cpu.cgroups import cpus_in_quota
from tests.helpers import run_python

V2 = "30 23 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 25 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
    "33 25 0:29 {0} /sys/fs/cgroup/cpuset rw master:9 - cgroup cgroup rw,cpuset\n"
    "34 25 0:30 {0} /sys/fs/cgroup/cpu,cpuacct rw master:10 - cgroup cgroup rw,cpu,cpuacct\n"
)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def host(root, version, own, quotas, mounted="/"):
    """`quotas` are in CPUs, by folder below the mount. Their period is not the usual one."""
    groups = f"5:cpu,cpuacct:{own}\n4:cpuset:/other\n0::/\n" if version == 1 else f"0::{own}\n"
    mounts = "22 1 8:1 / / rw - ext4  rw\n" + (V1 if version == 1 else V2).format(mounted)
    write(root / "proc/self", {"cgroup": groups, "mountinfo": mounts})
    for group, cpus in quotas.items():
        if version == 1:
            quota = int(cpus * 50_000) if cpus else -1
            files = {"cpu.cfs_quota_us": f"{quota}\n", "cpu.cfs_period_us": "50000\n"}
            write(root / "sys/fs/cgroup/cpu,cpuacct" / group, files)
        else:
            quota = int(cpus * 50_000) if cpus else "max"
            write(root / "sys/fs/cgroup" / group, {"cpu.max": f"{quota} 50000\n"})
    return root


HOSTS = {
    "no quota": ("/a", {"": None, "a": None}, "/", None),
    "a namespace": ("/", {"": 4}, "/", 4),
    "a service": ("/system.slice/a:b.service", {"system.slice/a:b.service": 3}, "/", 3),
    "a Slurm job": ("/slurm/job/step/task", {"slurm/job": 6, "slurm/job/step": None}, "/", 6),
    "a tighter pod": ("/pods/pod/app", {"pods": 30, "pods/pod": 2, "pods/pod/app": 8}, "/", 2),
    "a tighter container": ("/pods/pod/app", {"pods/pod": 8, "pods/pod/app": 5}, "/", 5),
    "another's quota": ("/a", {"a": None, "a/child": 1, "b": 1, "other": 1}, "/", None),
    "a mounted branch": ("/docker/id", {"": 7, "docker/id": 1}, "/docker/id", 7),
    "within that branch": ("/docker/id/a", {"": 7, "a": 3}, "/docker/id", 3),
    "an escaped branch": (r"/a\x2db c", {"": 2}, r"/a\134x2db\040c", 2),
    "outside the branch": ("/elsewhere", {"": 2}, "/docker/id", None),
    "outside the namespace": ("/../b", {"": 2}, "/", None),
    "a fraction more": ("/", {"": 2.5}, "/", 2),
    "less than one": ("/", {"": 0.25}, "/", 1),
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", HOSTS)
def test_the_tightest_quota_over_the_process_counts(tmp_path, version, name):
    *layout, cpus = HOSTS[name]
    assert cpus_in_quota(host(tmp_path, version, *layout)) == cpus


def test_a_system_without_control_groups_has_no_quota(tmp_path):
    assert cpus_in_quota(tmp_path) is None


def test_the_default_threads_are_within_the_quota(tmp_path):
    code = f"""
        import importlib, pathlib, sparsetable as st
        from sparsetable._store.cpu import cgroups, runtime

        print(st.get_num_threads())
        cgroups.cpus_in_quota.__defaults__ = (pathlib.Path({str(tmp_path)!r}),)
        importlib.reload(runtime)
        print(st.get_num_threads())
    """
    host(tmp_path, 1, "/job/step", {"job": 1.5})
    before, after = run_python(code, OMP_NUM_THREADS="2").split()
    if before != "2":
        pytest.skip("needs two CPUs")
    assert after == "1"
