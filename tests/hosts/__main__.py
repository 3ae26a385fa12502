"""Runs scenes.py on hosts that are network namespaces with no way out. Arguments go to pytest.

It needs root, and Debian's iproute2, nftables, vde-switch and vde-wirefilter. All of it is inside
new network, mount and process namespaces, so nothing is left of it however it ends.
"""

import os
import shutil
import subprocess
import sys
import tempfile

from tests.helpers import ROOT

NEEDS = {
    "unshare": "util-linux",
    "ip": "iproute2",
    "nft": "nftables",
    "vde_switch": "vde-switch",
    "wirefilter": "vde-wirefilter",
}


def main():
    if lacking := [package for tool, package in NEEDS.items() if not shutil.which(tool)]:
        sys.exit(f"first run: apt-get install {' '.join(lacking)}")
    if os.geteuid():
        sys.exit("making network namespaces needs root")
    with tempfile.TemporaryDirectory(prefix="hosts-") as folder:
        apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        # A shell is process 1, since that has to collect the processes that lose their parents.
        pytest = "sh", "-c", '"$@"; exit $?', "-", sys.executable, "-m", "pytest", "-v"
        command = [*apart, *pytest, ROOT / "tests/hosts/scenes.py", *sys.argv[1:]]
        sys.exit(subprocess.call(command, env=os.environ | {"SPARSETABLE_HOSTS": folder}))


main()
