"""`ray start` on the host with this address.

Even when it is told that, Ray looks for a route to a public name server, to learn its address.
"""

import os
import sys

from ray._private import services
from ray.scripts.scripts import cli

# Finding a TPU would make Ray ask a metadata address.
OPTIONS = ["--num-cpus=0", '--resources={"TPU":0}', "--object-store-memory=100000000"]

if __name__ == "__main__":
    _, address, *options = sys.argv
    assert services.node_ip_address_from_perspective  # so that a rename stops this
    services.node_ip_address_from_perspective = lambda *_: address
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # the same, for the processes it starts
    cli(["start", f"--node-ip-address={address}", *OPTIONS, *options])
