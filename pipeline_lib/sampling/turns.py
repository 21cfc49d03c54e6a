"""Which of two experts a step trains, where `model.expert` is `both`."""

# The first turns are short, so that any run trains both. At every 50th step the two have had equally many.
_FIRST_TURNS = (1, 2, 4, 8, 10)
TURN_STEPS = 25


def expert_at(step: int) -> int:
    """0 or 1, for a step that is counted from 1. It does not depend on the run's length, so that can be raised."""
    left = step - 1
    if left >= 2 * TURN_STEPS:
        return left // TURN_STEPS % 2
    for length in _FIRST_TURNS:
        if left < 2 * length:
            break
        left -= 2 * length
    return left // length


def turns_in(steps: int) -> int:
    """How many turns a run of this many steps has."""
    early = min(steps, 2 * TURN_STEPS)
    changes = sum(expert_at(step) != expert_at(step + 1) for step in range(1, early))
    return 1 + changes + -(-(steps - early) // TURN_STEPS)
