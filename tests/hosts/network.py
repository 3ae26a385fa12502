"""Hosts on one bridge, which is in this process's own network namespace."""

import json
import os
import secrets
import signal
import site
import subprocess
from contextlib import suppress
from itertools import count
from pathlib import Path

HUB = "10.77.0.1"
_CUT = """
table inet cut {
    chain in { type filter hook input priority 0; iifname "eth0" drop; }
    chain out { type filter hook postrouting priority 0; oifname "eth0" drop; }
}
"""
_NUMBERS = count(2)


def run(command, **options):
    done = subprocess.run(command, shell=True, text=True, capture_output=True, **options)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout


def folder():
    return Path(os.environ["SPARSETABLE_HOSTS"])


def start_hub():
    """Refuses to go on in a namespace that has any way out."""
    links = json.loads(run("ip -json link"))
    assert "SPARSETABLE_HOSTS" in os.environ, "run `make hosts`"
    assert not any("UP" in link["flags"] for link in links), "this namespace is not a new one"
    run(f"ip link set lo up && ip link add hub up type bridge && ip addr add {HUB}/24 dev hub")
    run("mkdir -p /run/netns && mount -t tmpfs none /run/netns")
    # No name server is asked either.
    names = "".join(f"10.77.0.{n} host{n}\n" for n in range(1, 100))
    (folder() / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n{names}")
    run(f"mount --bind {folder()}/hosts /etc/hosts && mount --bind /dev/null /etc/resolv.conf")
    # As in distributed/_cluster.py: with this file in its home, Ray asks no metadata address.
    (home := folder() / "home").mkdir()
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (folder() / "ray").mkdir()
    os.environ.update(PYTHONUSERBASE=site.getuserbase(), HOME=str(home))
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.update(RAY_AUTH_MODE="token", GLOO_SOCKET_IFNAME="eth0", OMP_NUM_THREADS="1")
    os.environ.pop("RAY_ADDRESS", None)


def tries_to_leave():
    """For each namespace, how often something named an address that it has no route to."""
    ways_in = {"hub": ""} | {name: f"ip netns exec {name}" for name in os.listdir("/run/netns")}
    lines = {name: run(f"{way} nstat -asz IpOutNoRoutes") for name, way in ways_in.items()}
    return {name: int(text.split()[-2]) for name, text in lines.items()}


class Host:
    """With `delay`, each packet to it or from it takes that many milliseconds, and some jitter."""

    def __init__(self, delay=0):
        n = next(_NUMBERS)
        self.name, self.address = f"host{n}", f"10.77.0.{n}"
        (own := folder() / self.name).mkdir()
        run(f"ip netns add {self.name}")
        run(f"ip link add v{n} up master hub type veth peer eth0 netns {self.name}")
        run(f"ip -n {self.name} addr add {self.address}/24 dev eth0")
        run(f"ip -n {self.name} link set eth0 up && ip -n {self.name} link set lo up")
        # Each host has its own files where Ray keeps its sockets.
        mount = f'mount --bind {own} {folder()}/ray && exec "$@"'
        self.inside = ["ip", "netns", "exec", self.name, "sh", "-c", mount, "-"]
        if delay:  # by two taps and a wire, which needs no netem in the kernel
            run(f"ip link add near{n} up type bridge && ip link set v{n} master near{n}")
            for tap, bridge in (f"a{n}", f"near{n}"), (f"b{n}", "hub"):
                run(f"ip tuntap add {tap} mode tap && ip link set {tap} up master {bridge}")
            quiet = f"</dev/null >{own}.log 2>&1"
            run(f"vde_switch --daemon --hub --tap a{n} --sock {own}.wire {quiet}")
            wire = f"wirefilter -v {own}.wire:tap://b{n} -d {delay}+{delay / 5}"
            run(f"setsid -f sh -c 'sleep infinity | {wire}' {quiet}")

    def start(self, *command, **options):
        return subprocess.Popen([*self.inside, *map(str, command)], **options)

    def cut(self):
        """Its packets are lost, and nobody is told."""
        run(f"ip netns exec {self.name} nft -f -", input=_CUT)

    def heal(self):
        run(f"ip netns exec {self.name} nft delete table inet cut")

    def die(self):
        """As in a power cut: no connection is closed."""
        self.cut()
        for process in run(f"ip netns pids {self.name}").split():
            with suppress(ProcessLookupError):
                os.kill(int(process), signal.SIGKILL)
