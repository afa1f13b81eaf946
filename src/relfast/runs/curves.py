"""The picture of one run's score, losses and logits, or of several runs' laid over each other."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogFormatter

from relfast.runs.log import Summary, quick_score
from relfast.system.atomic import replacing
from relfast.system.console import printable

_PANELS = {
    "Losses": {"loss_d": "critic", "loss_g": "generator"},
    "The critic's mean logit": {"logit_real": "real images", "logit_fake": "generated images"},
    "Gradient penalty, before its weight": {"penalty": ""},
    "Norm of the critic's gradient at its input": {"gradient_norm": ""},
    "How far apart the critic finds them (0: alike)": {
        "tv_bound": "total variation, at least",
        "js_bound": "Jensen–Shannon, at least",
    },
}
_STYLES = ("-", ":")


def _log_scale(panel: Axes) -> None:
    if panel.lines and panel.dataLim.y0 > 0:
        panel.set_yscale("log")
        panel.yaxis.set_major_formatter(LogFormatter())
        panel.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))


def _scores(panel: Axes, runs: Mapping[str, Summary], target: float | None) -> None:
    panel.set(xlabel="seconds of training", title="No score was taken")
    for number, run in enumerate(runs.values()):
        if not (lines := run.scored.lines):
            continue
        panel.plot([x["train_seconds"] for x in lines], [quick_score(x) for x in lines], f"C{number}.-")
        if full := [x for x in lines if "quick_score" in x]:
            label = None if panel.get_legend() else f"on {full[0]['score_samples']:,} samples"
            panel.plot(
                [x["train_seconds"] for x in full],
                [x["score"] for x in full],
                f"C{number}*",
                ms=11,
                label=label,
            )
            panel.legend()
        samples = lines[0].get("quick_samples", lines[0]["score_samples"])
        panel.set_title(lines[0]["metric"], parse_math=False)
        panel.set_ylabel(f"score on {samples:,} samples (lower is better)")
    if target is not None:
        panel.axhline(target, color="grey", linestyle="--", linewidth=1)
    _log_scale(panel)


def _series(panel: Axes, runs: Mapping[str, Summary], series: Mapping[str, str]) -> None:
    """One run's series differ in colour. Where the runs have the colours, their series differ in style."""
    alone = len(runs) == 1
    looks = [{"color": f"C{i}"} if alone else {"linestyle": _STYLES[i]} for i in range(len(series))]
    for number, run in enumerate(runs.values()):
        for key, look in zip(series, looks, strict=True):
            lines = [line for line in run.all.lines if line.get(key) is not None]
            if any(values := [line[key] for line in lines]):
                style: dict[str, Any] = {
                    "color": f"C{number}",
                    "marker": "." * (len(lines) < 3),
                    "linewidth": 1.2,
                } | look
                panel.plot([line["step"] for line in lines], values, **style)
    if not panel.lines:
        panel.text(
            0.5, 0.5, "not measured for this loss", ha="center", color="grey", transform=panel.transAxes
        )
    elif len(series) > 1:
        panel.legend([Line2D([], [], **{"color": "black"} | look) for look in looks], series.values())  # type: ignore[arg-type]
    panel.xaxis.set_major_formatter(EngFormatter(sep=""))


def save_curves(
    path: Path, runs: Mapping[str, Summary], target: float | None = None, signature: str = "relfast"
) -> None:
    figure = Figure(figsize=(15, 8))
    rows = 1 + (len(runs) - 1) // 3
    figure.subplots_adjust(
        left=0.05, right=0.985, bottom=0.07, top=0.93 - 0.028 * min(rows, 8), wspace=0.18, hspace=0.32
    )
    if len(runs) == 1:
        figure.suptitle(printable(next(iter(runs))), parse_math=False)
    else:
        handles = [Line2D([], [], color=f"C{number}") for number in range(len(runs))]
        legend = figure.legend(handles, ["run"] * len(runs), loc="upper center", ncols=3, frameon=False)
        for text, name in zip(legend.get_texts(), runs, strict=True):  # matplotlib would read "$" and "_".
            text.set(text=printable(name), parse_math=False)
    score, *panels = figure.subplots(2, 3).flat
    _scores(score, runs, target)
    for panel, (title, series) in zip(panels, _PANELS.items(), strict=True):
        _series(panel, runs, series)
        panel.set(xlabel="step", title=title)
    panels[-1].set_ylim(0, 1)  # A bound below 0 says nothing.
    for panel in figure.axes:
        panel.grid(alpha=0.3)
    # The font may lack a name's script, and matplotlib warns for each letter.
    with replacing(path) as file, warnings.catch_warnings(action="ignore"):
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=100, metadata={"Creator": signature})
