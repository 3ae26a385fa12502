"""Joining a Ray cluster, or starting one that talks to nothing beyond this machine."""

import atexit
import ipaddress
import os
import shutil
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray

from sparsetable.distributed import _ray_private

_joining = threading.Lock()


def current_address() -> str | None:
    # Asked first, since most of Ray's calls would otherwise start a cluster with its own defaults.
    return str(ray.get_runtime_context().gcs_address) if ray.is_initialized() else None


def join(address: str | None, timeout: float, may_start: bool) -> str:
    """Make this process part of a cluster, and return that cluster's address."""
    with _joining:
        if (current := current_address()) is not None:
            if address not in (None, "auto", current) and not _same(address, current):
                raise ValueError(
                    f"this process is in the Ray cluster at {current}, so it cannot use {address}; "
                    "leave out address, or call ray.shutdown() first"
                )
            return current
        if address := address or os.environ.get("RAY_ADDRESS"):
            _connect(address, timeout)
        elif may_start:
            _start()
        else:
            raise ConnectionError(
                "this process is in no Ray cluster; pass the table's address, or "
                'address="auto" on a machine where `ray start` has run'
            )
        return str(current_address())


def _endpoint(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path:
            return parts.hostname, parts.port
    raise ValueError(f"address must be 'host:port' or 'auto', got {address!r}")


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return ipaddress.ip_address(socket.gethostbyname(host))


def _same(address: str, current: str) -> bool:
    (host, port), (current_host, current_port) = _endpoint(address), _endpoint(current)
    return port == current_port and (_ip(host).is_loopback or _ip(host) == _ip(current_host))


def _connect(address: str, timeout: float) -> None:
    if address == "auto":
        address = _ray_private.auto_address()
    host, port = _endpoint(address)
    try:  # Ray itself would keep trying for minutes
        socket.create_connection((host, port), timeout).close()
    except OSError as error:
        raise ConnectionError(f"no Ray cluster answers at {address}: {error}") from None
    if _ip(host).is_loopback:
        with _on_loopback():
            _init(address)
    else:
        _init(address)


def _init(address: str, **options: Any) -> None:
    """`ray.init`, but a SIGTERM handler that the program has set stays."""
    if (handler := signal.getsignal(signal.SIGTERM)) is signal.SIG_DFL:
        ray.init(address, **options)
        return
    try:
        with _ray_private.no_native_signal_handlers():
            ray.init(address, **options)
    finally:
        # Ray sets a Python handler only in the main thread. None is one that C code has set.
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    """Set some variables for a while. Any others that Ray sets meanwhile stay."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Left alone, Ray swaps a loopback address for the routable one, and listens there."""
    # The variable is for Ray's own processes. This one read it when it imported Ray.
    with _environment(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"), _ray_private.single_machine():
        yield


def _start() -> None:
    # Even with usage statistics off, Ray asks cloud metadata addresses where it runs, unless it
    # finds this file in its home. So it gets a home of its own.
    home = Path(tempfile.mkdtemp(prefix="sparsetable-ray-"))
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    atexit.register(_stop, home, os.getpid())
    # The token belongs in the real home, where other processes look for it.
    _ray_private.ensure_auth_token()
    (home / ".ray").symlink_to(Path.home() / ".ray")
    variables = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    with _on_loopback(), _environment(**variables, RAY_USAGE_STATS_ENABLED="0"):
        # Finding a TPU would make it ask the metadata service too.
        _init("local", include_dashboard=False, resources={"TPU": 0})


def _stop(home: Path, starter: int) -> None:
    if os.getpid() == starter:
        ray.shutdown()
        shutil.rmtree(home, ignore_errors=True)
