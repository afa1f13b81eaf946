"""When a run draws its pictures: soon after it starts, and then ever more rarely."""

_SHORTEST_GAP, _LONGEST_GAP = 10, 600  # Seconds of training.
_GAP_SHARE = 0.15  # Of the training so far.
_DRAWING_SHARE = 0.05  # Of the training until the next picture.


class PictureClock:
    """It counts seconds of training."""

    def __init__(self, seconds: float) -> None:
        self._next = seconds + _SHORTEST_GAP

    def is_due(self, seconds: float) -> bool:
        return seconds >= self._next

    def note_drawn(self, seconds: float, took: float) -> None:
        gap = min(max(_GAP_SHARE * seconds, _SHORTEST_GAP), _LONGEST_GAP)
        # The first few are worth more than their share, as the pictures change fastest then.
        self._next = seconds + max(gap, min(took / _DRAWING_SHARE, 2 * seconds))
