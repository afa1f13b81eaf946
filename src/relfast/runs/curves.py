"""curves.png: a run's score, losses and logits."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from relfast.runs.files import replacing
from relfast.runs.log import Line

_MOST_POINTS = 1000
_PANELS = {
    "Losses": {"loss_d": "critic", "loss_g": "generator", "penalty": "penalty, unweighted"},
    "The critic's mean logit": {"logit_real": "real images", "logit_fake": "generated images"},
    "How far apart the critic finds them (0: alike)": {
        "tv_bound": "total variation, at least",
        "js_bound": "Jensen–Shannon, at least",
    },
}


def save_curves(path: Path, lines: list[Line], title: str) -> None:
    figure = Figure(figsize=(11, 7))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.08, top=0.9, wspace=0.16, hspace=0.34)
    figure.suptitle(title, parse_math=False)
    score, *panels = figure.subplots(2, 2).flat

    scored = [line for line in lines if line.get("score") is not None]
    score.set(xlabel="seconds of training", title="No score was taken")
    if scored:
        score.plot([line["train_seconds"] for line in scored], [line["score"] for line in scored], marker=".")
        score.set_title(f"{scored[-1]['metric']} (lower is better)", parse_math=False)
        if min(line["score"] for line in scored) > 0:
            score.set_yscale("log")
            score.yaxis.set_major_formatter(LogFormatter())
            score.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))

    shown = lines[:: 1 + len(lines) // _MOST_POINTS]
    for panel, (name, series) in zip(panels, _PANELS.items(), strict=True):
        for key, label in series.items():
            values = [line[key] for line in shown]
            if any(values):
                panel.plot(
                    [line["step"] for line in shown], values, label=label, marker="." * (len(shown) < 3)
                )
        panel.set(xlabel="step", title=name)
        if panel.lines:
            panel.legend(loc="best")
    panels[-1].set_ylim(0, 1)  # A bound below 0 says nothing.
    for panel in figure.axes:
        panel.grid(alpha=0.3)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=100)
