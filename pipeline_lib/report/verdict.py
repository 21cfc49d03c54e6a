"""Whether a run worked, from its validation losses and the scores of its videos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pipeline_lib.console import pluralize
from pipeline_lib.metrics import FILES_TO_JUDGE_BY, describe_validation_files

# A rise in the loss is overfitting once it passes either share. The noise is fixed, but the weights wander a little.
_SHARE_OF_BEST_LOSS = 0.02
_SHARE_OF_GAIN = 0.25
_LIKENESS_MARGIN = 0.01  # A smaller lead is no reason to take an earlier step.
_MORE_STEPS = "It is not overfitting, and more train.steps may help."


@dataclass(frozen=True)
class Verdict:
    """The box at the top of the report."""

    is_good: bool
    headline: str
    details: list[str]


def judge(
    base: float | None, final: float | None, by_step: dict[int, float], compares: bool = True, files: Sequence[str] = ()
) -> Verdict:
    """The verdict on the validation losses of `files`. `compares`: were those `by_step` measured as the other two?"""
    if base is None or final is None:
        headline = "The validation split is empty (curate.holdout), so there is no validation loss."
        return Verdict(False, headline, ["Judge by the generated videos."])
    fell = final < base
    outcome = f"fell by {_share(1 - final / base)}," if fell else "did not fall: it went"
    is_good, details = _judge_curve(by_step, base if compares else None)
    if not compares:
        details.append("The validation losses during training were measured under other keys of evaluate or export.")
    if files:
        details.append(describe_validation_files(files))
        is_good = is_good and len(files) >= FILES_TO_JUDGE_BY
    return Verdict(fell and is_good, f"Validation loss {outcome} from {base:.4f} to {final:.4f}.", details)


def _judge_curve(losses: dict[int, float], base: float | None) -> tuple[bool, list[str]]:
    """Whether the validation loss beat the base model's without overfitting, and sentences that say so."""
    if len(losses) < 2:
        unknown = "It was measured only at the end, so the best step and any overfitting are not known."
        return True, [unknown, "For the next run, set runtime.evaluate_every below train.steps."]
    best = min(losses, key=losses.__getitem__)
    last = max(losses)
    if best == last:
        where = f"It was best at step {best:,}, the last."
    else:
        where = f"It was best at step {best:,} ({losses[best]:.4f})."
    if base is not None and losses[best] >= base:
        return False, [where, "Even that is no better than the base model. Try another train.optimizer.lr."]
    if best == last:
        return True, [where, _MORE_STEPS]

    rise = losses[last] - losses[best]
    allowed_rise = _SHARE_OF_BEST_LOSS * losses[best]
    if base is not None:
        allowed_rise = min(allowed_rise, _SHARE_OF_GAIN * (base - losses[best]))
    export = f"`reelmill export --step {best}` exports the best step."
    if rise <= allowed_rise:
        return True, [where, "It has levelled off since, and is not overfitting.", export]
    return False, [where, f"It has risen by {_share(rise / losses[best])} since, so it is overfitting.", export]


def with_scores(verdict: Verdict, quality: dict[str, Any], exportable: Sequence[int]) -> Verdict:
    """The verdict with what the scores say of copying, and of which step to take."""
    details = [*verdict.details, *_step_by_likeness(quality["by_step"], exportable)]
    copies = sum(each["is_copy"] for each in quality["nearest"])
    if not copies:
        return replace(verdict, details=details)
    warning = f"Near copies of training clips: {copies:,} of the {quality['trained']['videos']:,} generated videos."
    return Verdict(False, verdict.headline, [warning, *(each for each in details if each != _MORE_STEPS)])


def _step_by_likeness(steps: list[dict[str, Any]], exportable: Sequence[int]) -> list[str]:
    """It is never one that copies, however high its likeness."""
    if len(steps) < 2:
        return []
    originals = [each for each in steps if not each["copies"]]
    if not originals:
        return ["Every step with videos has a near copy. Train on more footage, or for fewer steps."]
    best = max(originals, key=lambda each: each["likeness"])
    subject = "Likeness" if originals == steps else "Of the steps without a near copy, likeness"
    judged_on = pluralize(best["videos"], "video")
    found = f"{subject} was highest at step {best['step']:,} ({best['likeness']:.3f}, on {judged_on} a step)."
    last = steps[-1]
    if best is last:
        return [found]
    if not last["copies"] and best["likeness"] - last["likeness"] < _LIKENESS_MARGIN:
        return [found, f"Step {last['step']:,} is about as good."]
    if best["step"] in exportable:
        return [found, f"`reelmill export --step {best['step']}` exports it."]
    return [found, "Its weights were not kept (runtime.keep_sampled_weights)."]


def _share(value: float) -> str:
    return f"{value:.0%}" if value >= 0.095 else f"{100 * value:.2g}%"
