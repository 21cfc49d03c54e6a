"""A real Ray cluster on loopback, started with the commands of docs/ray.md."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.projects import REPOSITORY, wait_for

_HOST = "127.0.0.2"  # Ray would replace 127.0.0.1 with an address that other machines reach.
_VARIABLES = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_failure_threshold": "3",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Nodes:
    def __init__(self, folder):
        with socket.create_server((_HOST, 0)) as probe:
            self.port = probe.getsockname()[1]
        self.address = f"{_HOST}:{self.port}"
        self._folder = Path(folder)
        self._started = []

    def add(self, gpus=0):
        """Start a node with one CPU, or one for each GPU, and return its process. The first is the head."""
        role = [f"--address={self.address}"]
        if not self._started:
            role = ["--head", f"--port={self.port}", "--include-dashboard=false", f"--temp-dir={self._folder}"]
        resources = [f"--num-cpus={max(1, gpus)}", f"--num-gpus={gpus}", "--object-store-memory=80000000"]
        ports = [
            f"--node-ip-address={_HOST}",
            "--min-worker-port=0",
            "--max-worker-port=0",
            "--dashboard-agent-listen-port=0",
        ]
        command = [Path(sys.executable).with_name("ray"), "start", *role, *resources, *ports, "--block"]
        log = self._folder / f"node-{len(self._started)}.log"
        with log.open("w") as output:
            node = psutil.Popen(
                command,
                env=os.environ | {"PYTHONUNBUFFERED": "1"},
                cwd=REPOSITORY,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        self._started.append(node)
        wait_for(lambda: "--block" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node

    def close(self):
        import ray  # Not before the variables are set, since it reads some as it loads.

        ray.shutdown()
        for node in reversed(self._started):
            kill(node)


def kill(node):
    """As a power cut would: all of its processes at once."""
    with suppress(psutil.NoSuchProcess):
        processes = [node, *node.children(recursive=True)]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for each in processes:
                with suppress(psutil.NoSuchProcess):
                    end(each)
    node.wait()


def runs(node, word):
    """Whether one of a node's processes has this word in its command line."""
    for each in node.children(recursive=True):
        with suppress(psutil.Error):
            if word in " ".join(each.cmdline()):
                return True
    return False


@contextmanager
def ray_cluster(gpus=0):
    """With its head node. The path of a socket in pytest's folder would be too long."""
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        nodes = Nodes(folder)
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (_VARIABLES | {"RAY_ADDRESS": nodes.address}).items():
                patch.setenv(name, value)
            try:
                nodes.add(gpus)
                yield nodes
            finally:
                nodes.close()
