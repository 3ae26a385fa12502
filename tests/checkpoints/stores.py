"""Places that URLs lead to: an S3 server on loopback, and file systems in this process."""

import json
import secrets
import subprocess
import sys
from contextlib import contextmanager

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

_SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.getLogger("werkzeug").setLevel(logging.ERROR)
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@contextmanager
def s3_server():
    """Meanwhile s3://bucket is on moto, for this process and those that it starts."""
    command, pipe = [sys.executable, "-c", _SERVER], subprocess.PIPE
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with subprocess.Popen(command, stdin=pipe, stdout=pipe) as server:
            try:
                endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
                options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
                patch.setenv("FSSPEC_S3", json.dumps(options))
                patch.setitem(fsspec.config.conf, "s3", options)
                fsspec.filesystem("s3").mkdir("bucket")
                yield
            finally:
                server.kill()


class WithoutRename(MemoryFileSystem):
    """It can only put, get, list and remove."""

    protocol = "plain"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("plain://"))

    def cp_file(self, *paths, **options):
        raise NotImplementedError


fsspec.register_implementation("plain", WithoutRename, clobber=True)


def new_url(protocol):
    """With characters that are special in patterns and in URLs. It ends the last one in memory."""
    MemoryFileSystem.store.clear()
    return f"{protocol}://bucket/{secrets.token_hex(4)}/run [1]"


def files_at(url):
    system, path = fsspec.url_to_fs(url)
    system.invalidate_cache()
    return {name.rpartition("/")[2]: system.cat_file(name) for name in system.find(path)}
