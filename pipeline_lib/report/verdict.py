"""Whether a run worked, from its validation losses."""

from dataclasses import dataclass

# A rise counts past either share. The noise is fixed, so only the weights move the loss, but they wander a little.
_OF_THE_BEST, _OF_THE_GAIN = 0.02, 0.25


@dataclass(frozen=True)
class Verdict:
    is_good: bool
    headline: str
    details: list[str]


def judge(base: float | None, final: float | None, on_the_way: dict[int, float], compares: bool = True) -> Verdict:
    """`compares` is whether the losses on the way were measured as the other two were."""
    if base is None or final is None:
        none = "No sample was held out (curate.holdout), so there is no validation loss."
        return Verdict(False, none, ["Judge by the samples."])
    fell, change = final < base, f"from {base:.4f} to {final:.4f}"
    outcome = f"fell by {_share(1 - final / base)}," if fell else "did not fall: it went"
    is_sound, details = _course(on_the_way, base if compares else None)
    details += ["The losses on the way were measured under other keys of evaluate or export."] * (not compares)
    return Verdict(fell and is_sound, f"Validation loss {outcome} {change}.", details)


def _course(losses: dict[int, float], base: float | None) -> tuple[bool, list[str]]:
    if len(losses) < 2:
        unknown = "It was measured only at the end, so the best step and any overfitting are not known."
        return True, [unknown, "For the next run, set runtime.evaluate_every below train.steps."]
    best, last = min(losses, key=losses.__getitem__), max(losses)
    where = f"It was best at step {best:,}" + (", the last." if best == last else f" ({losses[best]:.4f}).")
    if base is not None and losses[best] >= base:
        return False, [where, "Even that is no better than the base model. Try another train.optimizer.lr."]
    if best == last:
        return True, [where, "It is not overfitting, and more train.steps may help."]
    rise, export = losses[last] - losses[best], f"`reelmill export --step {best}` exports the best step."
    if rise <= _OF_THE_BEST * losses[best] and (base is None or rise <= _OF_THE_GAIN * (base - losses[best])):
        return True, [where, "It has levelled off since, and is not overfitting.", export]
    return False, [where, f"It has risen by {_share(rise / losses[best])} since, so it is overfitting.", export]


def _share(value: float) -> str:
    return f"{value:.0%}" if value >= 0.095 else f"{100 * value:.2g}%"
