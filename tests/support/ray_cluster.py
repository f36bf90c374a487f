"""A Ray cluster of two CPUs that listens on loopback and calls nobody."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE
from types import SimpleNamespace

import psutil

from xtask.environment import ROOT

# Even with the dashboard and usage statistics off, Ray starts a process for them, which asks the
# clouds' metadata addresses where it is unless it finds a bootstrap file. So there is such a file,
# and that process is not started.
HEAD = """
import sys, ray
from unittest import mock
with mock.patch("ray._private.node.Node.start_api_server"):
    cluster = ray.init(
        "local", num_cpus=2, num_gpus=0, include_dashboard=False, log_to_driver=False,
        object_store_memory=80 * 2**20, _node_ip_address="127.0.0.1", _temp_dir=sys.argv[1],
    )
print("address", cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""


@contextmanager
def ray_cluster():
    """Gives its ``address``, the ``env`` for a driver, and its ``processes()``."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # Short: it holds Unix sockets.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        env = os.environ | {
            "HOME": folder,
            "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this keeps it to loopback.
        }
        command = [sys.executable, "-c", HEAD, folder]
        with psutil.Popen(command, env=env, stdin=PIPE, stdout=PIPE, text=True) as head:
            address = next(line.split()[1] for line in head.stdout if line.startswith("address"))
            yield SimpleNamespace(
                address=address, env=env, processes=lambda: head.children(recursive=True)
            )
