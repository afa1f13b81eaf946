"""Says in words what has gone wrong with a run, and what to try."""

from collections.abc import Iterator

from relfast.recipes.config import Config
from relfast.runs.log import Summary, quick_score

_FIRST_STEP = 1000  # Every run starts with samples that are alike, and a critic that tells them apart.
_COLLAPSED_VARIETY = 0.25
_WON_BOUND, _WON_LINES = 0.98, 5
_WORSE, _WORSE_SCORES = 1.25, 3


def _collapse(config: Config, log: Summary) -> str | None:
    variety = log.all.recent[-1].get("variety")
    if variety is None or variety > _COLLAPSED_VARIETY:
        return None
    remedy = "double --penalty-weight" if config.penalty else f"use --loss {config.base_loss}-r1r2"
    return (
        f"The generator has collapsed: its samples differ from each other {variety:.0%} as much as "
        f"real images do. In a new run, halve --lr-generator, or {remedy}."
    )


def _critic_has_won(config: Config, log: Summary) -> str | None:
    lines, scored = list(log.all.recent)[-_WON_LINES:], list(log.scored.recent)[-2:]
    improving = len(scored) == 2 and quick_score(scored[1]) < 0.95 * quick_score(scored[0])
    if improving or len(lines) < _WON_LINES or any((line["tv_bound"] or 0) < _WON_BOUND for line in lines):
        return None
    remedies = ["add --augment all"] * (config.augment == "none") + ["halve --lr-critic"]
    remedies.append(
        "or raise --penalty-weight" if config.penalty else f"or use --loss {config.base_loss}-r1r2"
    )
    return (
        "The critic has won outright: it tells every generated image from the real ones, so the generator "
        f"learns little from it. In a new run, {', '.join(remedies)}."
    )


def _worsening(config: Config, log: Summary) -> str | None:
    scores = [quick_score(line) for line in log.scored.recent][-_WORSE_SCORES:]
    if not log.best or min(scores) <= _WORSE * quick_score(log.best):
        return None
    remedy = "add --augment all" if config.augment == "none" else "use more images"
    return (
        f"The score has been worsening: it was {quick_score(log.best):.1f} at step {log.best['step']:,}, "
        f"and is {scores[-1]:.1f}. best.safetensors keeps that generator. "
        f"In a new run, {remedy}, or halve the learning rates."
    )


class Adviser:
    """Says each thing once."""

    def __init__(self, config: Config) -> None:
        self._config, self._unsaid = config, [_collapse, _critic_has_won, _worsening]

    def news(self, log: Summary) -> Iterator[str]:
        for check in list(self._unsaid) if log.all.recent[-1]["step"] >= _FIRST_STEP else []:
            if advice := check(self._config, log):
                self._unsaid.remove(check)
                yield advice
