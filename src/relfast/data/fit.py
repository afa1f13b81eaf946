"""Turns any decoded image into a run's channels and size."""

import numpy as np
from PIL import Image, ImageOps

from relfast.settings import Size


def fit(image: Image.Image, size: Size, channels: int) -> np.ndarray:
    """H×W×C uint8: laid on white, resized with antialiasing and cropped about its centre."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = ImageOps.fit(image.convert("L" if channels == 1 else "RGB"), size, Image.Resampling.LANCZOS)
    return np.asarray(image).reshape(size.height, size.width, channels)


def fit_all(images: np.ndarray, size: Size, channels: int) -> np.ndarray:
    """The same for N×H×W×C uint8 images."""
    if images.shape[1:] == (size.height, size.width, channels):
        return np.require(images, requirements=["C", "W", "E"])
    fitted = np.empty((len(images), size.height, size.width, channels), np.uint8)
    for index, image in enumerate(images):
        fitted[index] = fit(Image.fromarray(image[..., 0] if image.shape[2] == 1 else image), size, channels)
    return fitted
