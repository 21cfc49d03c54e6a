"""The commands that start an agent on each node: directly, over ssh or through srun."""

import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

_AGENT = (sys.executable, "-m", "pipeline_lib.parallel.cluster.agent")
# It never asks for a password, and gives up on a silent machine within half a minute.
_SSH = ("ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=8", "-oServerAliveCountMax=3")


@dataclass(frozen=True)
class Transport:
    """One connection that starts agents, and carries their control channels."""

    kind: Literal["direct", "ssh", "srun"]
    name: str
    nodes: range  # the numbers of those that it reaches

    def command(self, job_dir: Path) -> list[str]:
        if self.kind == "srun":  # Each agent learns its number from Slurm.
            layout = [f"--nodes={len(self.nodes)}", f"--ntasks={len(self.nodes)}", "--ntasks-per-node=1"]
            # From Slurm 22.05 to 23.11.0, a step does not inherit the job's cores.
            if cores := os.environ.get("SLURM_CPUS_PER_TASK"):
                layout.append(f"--cpus-per-task={cores}")
            options = ["--export=ALL", "--input=all", "--cpu-bind=none", "--quiet"]
            return ["srun", *layout, *options, *_AGENT, str(job_dir)]
        agent = [*_AGENT, str(job_dir), str(self.nodes[0])]
        if self.kind == "direct":
            return agent
        # `python -m` finds an experiment's own copy of the code through the working folder.
        return [*_SSH, self.name, f"cd {shlex.quote(str(Path.cwd()))} && exec {shlex.join(agent)}"]


def routes_to(nodes: Literal["auto"] | list[str]) -> list[Transport]:
    """The transports that reach `runtime.nodes`. Empty where this machine is to work alone."""
    if nodes == "auto":
        allotted = int(os.environ.get("SLURM_JOB_NUM_NODES", "0"))
        # The shell that salloc opens may be on a login node, which is not the job's.
        outside_job = allotted == 1 and "SLURMD_NODENAME" not in os.environ
        return [Transport("srun", "srun", range(allotted))] if allotted > 1 or outside_job else []
    return [
        Transport("direct" if host == "localhost" else "ssh", host, range(number, number + 1))
        for number, host in enumerate(nodes)
    ]
