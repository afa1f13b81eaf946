"""The demo set: lit shapes on a night-blue ground. Its modes are known, so dropped ones can be counted."""

from collections.abc import Sequence

import numpy as np

from relfast.data.resize import fit, from_pixels
from relfast.data.source import Labels, Source
from relfast.system.errors import UserError
from relfast.system.size import Size

# A shape's outline: its number of corners, and the radius between two corners over that at one.
SHAPES = {"disc": (0, 1.0), "triangle": (3, 0.5), "square": (4, 0.5**0.5), "star": (5, 0.5)}
COLOURS = {
    "coral": (255, 99, 97),
    "amber": (255, 196, 61),
    "green": (92, 214, 112),
    "cyan": (64, 208, 232),
    "violet": (158, 128, 255),
    "pink": (255, 128, 208),
}
MODES = [f"{colour} {shape}" for shape in SHAPES for colour in COLOURS]
COUNT = 200 * len(MODES)

_LARGEST = 256
_GROUND = np.array([22, 26, 48])
_RADII = {"disc": 0.58, "triangle": 0.78, "square": 0.72, "star": 0.76}
_ROUND = 0.22  # Halfway from the symmetry of a disc to that of a square, the least cornered shape.


def _plane(size: Size) -> np.ndarray:
    """Each pixel as a complex number. The short side runs from -1 to 1."""
    x, y = ((np.arange(side) + 0.5 - side / 2) * 2 / min(size) for side in size)
    return (x[None, :] + 1j * y[:, None]).astype(np.complex64)


def _distance(points: np.ndarray, corners: int, inner: float) -> np.ndarray:
    """How far outside an outline of radius 1 each point is."""
    if not corners:
        return np.abs(points) - 1
    half = np.pi / corners
    folded = np.abs(points) * np.exp(1j * np.abs((np.angle(points) + half) % (2 * half) - half))
    edge = inner * np.exp(1j * half) - 1
    return -((folded - 1) * np.conj(edge) / np.abs(edge)).imag


def draw(size: Size, count: int = COUNT) -> np.ndarray:
    """N×H×W×3 uint8 images. Image i shows MODES[i % len(MODES)]."""
    stream, plane = np.random.default_rng(0), _plane(size)
    images = np.empty((count, *plane.shape, 3), np.uint8)
    for mode, name in enumerate(MODES):
        colour, shape = name.split()
        batch = images[mode :: len(MODES)]
        x, y, scale, turn = stream.uniform(-1, 1, (4, len(batch), 1, 1)).astype(np.float32)
        radius = _RADII[shape] * (1 + 0.1 * scale)
        points = (plane - 0.14 * (x + 1j * y)) / radius
        upright = points * np.exp(1j * (np.pi / 2 + 0.3 * turn + (np.pi / 4 if shape == "square" else 0)))
        pixels_outside = _distance(upright, *SHAPES[shape]) * radius * min(size) / 2
        cover = np.clip(0.5 - pixels_outside, 0, 1)[..., None]
        lit = np.array(COLOURS[colour]) * np.clip(0.88 - 0.12 * points.imag, 0, 1)[..., None]
        batch[:] = np.round(_GROUND + cover * (lit - _GROUND))
    return images


class Demo(Source):
    name, count, size, channels = "demo", COUNT, Size(32, 32), 3

    def ready(self, size: Size, channels: int) -> tuple[np.ndarray, str]:
        if max(size) > _LARGEST:
            raise UserError(f"the demo set is drawn at up to {_LARGEST} px. Lower --size, or give --data")
        images = draw(size)
        if channels != 3:
            images = np.stack([fit(from_pixels(image), size, channels) for image in images])
        return images, "demo"  # Not a digest: machines round the drawing differently.

    def labels(self, indices: Sequence[int]) -> Labels:
        return Labels([MODES[index % len(MODES)] for index in indices])


def classify(images: np.ndarray) -> np.ndarray:
    """The index in MODES of each N×H×W×3 image, or -1 where it shows no clear shape."""
    plane = _plane(Size(images.shape[2], images.shape[1]))
    mask = images.max(-1) > 128
    area = np.maximum(mask.sum((1, 2)), 1)

    def mean(values: np.ndarray) -> np.ndarray:
        return (values * mask).sum((1, 2)) / area

    palette = np.array(list(COLOURS.values()))
    paint = np.stack([mean(images[..., channel]) for channel in range(3)], 1)
    likeness = (paint @ palette.T) / np.linalg.norm(palette, axis=1)
    likeness /= np.linalg.norm(paint, axis=1, keepdims=True) + 1e-9

    # The k-th power of the points about their centre averages to zero unless there are k corners.
    points = plane - mean(plane)[:, None, None]
    symmetry = {k: np.abs(mean(points**k)) / (mean(np.abs(points) ** k) + 1e-9) for k in (2, 3, 4, 5)}
    shape = np.stack([symmetry[k] if k else np.full(len(images), _ROUND) for k, _ in SHAPES.values()]).argmax(
        0
    )

    # A filled shape keeps its pixels near its centre; noise does not.
    spread = mean(np.abs(points) ** 2) * 2 * np.pi / (area * (2 / min(plane.shape)) ** 2)
    share = area / min(plane.shape) ** 2
    clear = (likeness.max(1) > 0.99) & (spread < 1.4) & (symmetry[2] < 0.25) & (share > 0.08) & (share < 0.45)
    return np.where(clear, shape * len(COLOURS) + likeness.argmax(1), -1)


def covered_modes(images: np.ndarray) -> int:
    """How many modes have at least a fifth of their fair share of the images."""
    found = classify(images)
    counts = np.bincount(found[found >= 0], minlength=len(MODES))
    return int((counts >= len(images) / len(MODES) / 5).sum())
