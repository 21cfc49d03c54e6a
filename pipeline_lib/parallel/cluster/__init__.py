"""Work on several machines: the head starts an agent on each, and each agent is a `torchrun`.

Head and agents talk over a control channel: lines of JSON on the agents' standard input and output, which a transport
(ssh or srun) carries. So there is no port to guard, and an agent knows that the head has died when its input ends.

    agent: {"node", "host", "gpus", "device_bytes", "port", "library"}    the handshake
    head:  {"node", "reserve"}                                            that node is to lock this many GPUs
    agent: {"node", "reserved"}                                           it has locked them
    head:  {"processes", "address", "port", "variables"}                  start this many workers
    head:  {"order": "go on" | "stop" | "end"}                            a heartbeat; save and exit; exit now
    agent: {"node", "exit_codes", "error"}                                its workers have exited

On a Ray cluster, `on_ray.py` and `ray_actor.py` take the place of the head, the agents and the transports.
"""

MESSAGE_PREFIX = "@reelmill "  # sets an agent's messages apart from what its workers print

__all__: list[str] = []
