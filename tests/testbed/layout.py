"""Every name, address and path of the test bed. There is one bed a machine, so any process can find it."""

import os
from pathlib import Path

NAME = "gpubench-testbed"
REPOSITORY = Path(__file__).resolve().parents[2]

STATE = Path("/var/local") / NAME
KUBECONFIG = STATE / "kubeconfig"
SHARED = STATE / "shared"
LOGS = STATE / "logs"
# A running bed keeps the cache that it was started with, whatever a later shell says.
CACHE_IN_USE = STATE / "cache"
_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / NAME
CACHE = Path(CACHE_IN_USE if CACHE_IN_USE.exists() else os.environ.get("TESTBED_CACHE") or _USER_CACHE).resolve()

HUB = "hub"
NODES = ("node-0", "node-1", "node-2", "node-3")
GPUS_PER_NODE = 8

NETWORK = "10.213.0.0/16"
HUB_ADDRESS = "10.213.0.1"
HOST_ADDRESS = "10.213.0.254"
SERVICE_RANGE = "10.213.128.0/20"
API_SERVICE_ADDRESS = "10.213.128.1"
SERVER = f"https://{HUB_ADDRESS}:443"


def node_address(node):
    return f"10.213.0.{10 + NODES.index(node)}"


def pod_range(node):
    return f"10.213.{10 + NODES.index(node)}.0/24"
