"""Every private name of Ray that is used, with the reason that no public one will do.

Each is imported where it is used, so that a rename in Ray breaks only the call that needs it.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

# Ray has no public store that outlives every actor, and a table must be found without its shards.


def kv_get(namespace: str, key: str) -> bytes | None:
    from ray.experimental.internal_kv import _internal_kv_get

    value: bytes | None = _internal_kv_get(key, namespace=namespace)
    return value


def kv_put(namespace: str, key: str, value: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key, value, namespace=namespace)


def kv_delete(namespace: str, key: str) -> None:
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(key, namespace=namespace)


def auto_address() -> str:
    """What "auto" stands for. It must be known before `ray.init`, to see if it is on loopback."""
    from ray._private.services import get_ray_address_from_environment

    return str(get_ray_address_from_environment("auto", None))


def ensure_auth_token() -> None:
    """Write the token now. `ray.init` would write it later, into the temporary home."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled()


def single_machine() -> AbstractContextManager[None]:
    """Keep this process on loopback."""
    return _constant("ENABLE_RAY_CLUSTER", False)


def no_native_signal_handlers() -> AbstractContextManager[None]:
    """Keep Ray's C++ core from taking SIGTERM, which only the main thread could take back."""
    return _constant("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)


@contextmanager
def _constant(name: str, value: bool) -> Iterator[None]:
    """Each has a public environment variable, but Ray reads that only when it is imported."""
    from ray._private import ray_constants

    # If Ray has dropped the name, this raises before anything listens on a routable address.
    before = getattr(ray_constants, name)
    setattr(ray_constants, name, value)
    try:
        yield
    finally:
        setattr(ray_constants, name, before)
