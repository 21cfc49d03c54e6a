"""How many processes each node runs."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from pipeline_lib.errors import ReelmillError
from pipeline_lib.parallel.devices import process_count


def place(machines: Sequence[tuple[str, int]], processes: int | Literal["auto"], most: int, multiple: int) -> list[int]:
    """From each node's host name and number of GPUs. Nodes that get none come last."""
    named = Counter(host for host, _ in machines)
    room = [gpus // named[host] for host, gpus in machines]  # A machine that is named twice shares its GPUs.
    if any(gpus for _, gpus in machines) and 0 in room:
        host = machines[room.index(0)][0]
        raise ReelmillError(f"runtime.nodes: {host} has no GPU to give, while other nodes do. Take it off the list.")
    left = process_count(processes, most, multiple, sum(room), len(machines))
    room = room if any(room) else [left] * len(machines)
    # Devices that share a sequence talk the most, so they stay on one machine if they can.
    unit = multiple if all(each % multiple == 0 for each in room) else 1
    if not any(gpus for _, gpus in machines) and left < unit * len(machines):
        unit = 1
    counts = [0] * len(machines)
    while left:
        for node in range(len(machines)):
            if left and counts[node] < room[node]:
                counts[node] += unit
                left -= unit
    return counts
