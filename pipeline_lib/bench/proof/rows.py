"""The proof's figures as Markdown, in the rows of the tables in docs/performance.md."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Figures = dict[str, Any]


@dataclass(frozen=True)
class Target:
    part: str
    work: str
    aim: float
    shape: int = 0  # which of the part's shapes


_SPEEDUPS = (
    Target("vae", "Wan 2.1 VAE", 2.5),
    Target("vae-wan22", "Wan 2.2 VAE", 2.5),
    Target("vae-cogvideox", "CogVideoX VAE", 2.5),
    Target("vae-ltx", "LTX-2 VAE", 1.3),
    Target("vae-image", "SD VAE", 1.7),
    Target("step", "LoRA step of Wan 1.3B, 17 frames", 1.7),
    Target("step", "LoRA step of Wan 1.3B, 81 frames", 1.4, shape=1),
    Target("step-cogvideox", "LoRA step of CogVideoX 2B", 1.5),
    Target("step-ltx", "LoRA step of LTX-2.3, 12 of its 48 blocks", 1.3),
)
_RATES = (
    Target("loop", "the loop, against the bare step", 0.97),
    Target("extract", "`extract`, against the VAE alone", 0.85),
)
_PRESETS = ("wan-1.3b", "wan-14b")
_MOST_ERROR = 3  # times diffusers' own distance from fp32
_MOST_DIFFERENCE = 0.25  # from diffusers, relative to its largest value, where there is no result in fp32 to go by


def wrong_paths(timings: Sequence[Figures]) -> list[Figures]:
    """The paths whose results differ from diffusers' beyond half precision's rounding, or are not finite (None)."""
    stock = {each["work"]: each for each in timings if each["path"] == "stock"}

    def is_wrong(timing: Figures) -> bool:
        if timing["error"] is None:
            return True
        if usual := stock[timing["work"]]["error_fp32"]:
            return bool(timing["error_fp32"] > _MOST_ERROR * usual)
        return bool(timing["error"] > _MOST_DIFFERENCE)

    return [each for each in timings if is_wrong(each)]


def results_page(results: dict[str, Figures], details: bool) -> str:
    setups = dict.fromkeys(each["setup"] for each in results.values() if "setup" in each)
    sections = [f"{setup}." for setup in setups]
    if any(each.get("is_rehearsal") for each in results.values()):
        sections.append("**A rehearsal at toy sizes measures nothing, so it has no figure in this table.**")
    sections.append(_table(["Work", "Aim", "Measured"], list(_target_rows(results))))
    if details:
        outcomes = [[f"`{part}`", each["outcome"], f"{each.get('seconds', 0):.0f}"] for part, each in results.items()]
        sections.append(_table(["Part", "Outcome", "Seconds"], outcomes))
        checks = [[each["name"], "FAULT" if each["fault"] else "ok", each["found"]] for each in _all(results, "checks")]
        sections.append(_table(["Check", "Result", "Found"], checks))
        headings = ["Work", "Path", "Median, ms", "Spread, ms", "Speed-up", "Peak MiB", "Error", "Of the limit"]
        sections.append(_table(headings, [_timing_row(each) for each in _all(results, "timings")]))
    return "\n\n".join(filter(None, sections)) + "\n"


def _target_rows(results: dict[str, Figures]) -> Iterator[list[str]]:
    measured = {part: each for part, each in results.items() if not each.get("is_rehearsal")}
    for target in _SPEEDUPS:
        yield [target.work, f"{target.aim}×", _speedup(target, measured.get(target.part, {}))]
    for target in _RATES:
        yield [target.work, f"{target.aim:.0%}", _rate(target, measured.get(target.part, {}))]
    for preset in _PRESETS:
        yield [f"`extract` and `train` of `{preset}`", "23 GiB", _fit(measured.get(preset, {}))]


def _speedup(target: Target, figures: Figures) -> str:
    timings = figures.get("timings", [])
    works = list(dict.fromkeys(each["work"] for each in timings))[target.shape :][:1]
    wrong = wrong_paths(timings)
    ours = [each for each in timings if each["work"] in works and each["path"] != "stock" and each not in wrong]
    if not ours:
        return _lacking(figures)
    best = max(ours, key=lambda each: each["speedup"])
    return _judged(f"{best['speedup']:.2f}× ({best['path']}), MFU {best['mfu']:.0%}", best["speedup"] >= target.aim)


def _rate(target: Target, figures: Figures) -> str:
    if not figures.get("data"):
        return _lacking(figures)
    rate = figures["data"][0]["baseline_seconds"] / figures["data"][0]["seconds"]
    return _judged(f"{rate:.1%}", rate >= target.aim)


def _fit(figures: Figures) -> str:
    if len(figures.get("stages", [])) < 2:
        return _lacking(figures)
    extract, train = figures["stages"]
    found = f"{extract['peak_gib']:.1f} and {train['peak_gib']:.1f} GiB"
    if train["steps_taken_again"]:
        found += f", steps taken again: {train['steps_taken_again']}"
    if train["compiling_failed"]:
        found += ", uncompiled"
    return _judged(found, not train["steps_taken_again"])


def _judged(found: str, is_met: bool) -> str:
    return found if is_met else f"{found}: missed"


def _lacking(figures: Figures) -> str:
    outcome = figures.get("outcome", "not run")
    return "not yet" if outcome == "not run" else outcome


def _all(results: dict[str, Figures], key: str) -> list[Figures]:
    return [row for each in results.values() for row in each.get(key, [])]


def _timing_row(timing: Figures) -> list[str]:
    return [
        timing["work"],
        timing["path"],
        f"{timing['median_ms']:,.0f}",
        f"{timing['spread_ms']:,.0f}",
        f"{timing['speedup']:.2f}×",
        f"{1024 * timing['peak_gib']:,.0f}",
        "not finite" if timing["error"] is None else f"{timing['error']:.1e}",
        f"{timing['limit_share']:.0%}",
    ]


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
