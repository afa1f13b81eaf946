"""The loader that decodes the original files with NVIDIA's DALI: on the GPU, where there is one."""

import io
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from torch import Tensor

from relfast.data.feeders import Streamed
from relfast.data.images import Images
from relfast.data.order import Order
from relfast.data.resize import crop_box, from_pixels
from relfast.system import hardware

_MOST_THREADS = 8


def _sample(images: Images, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An image's file, and the corners of the part to keep, as shares of its height and width."""
    original = images.original(index)
    if original is None:
        # DALI would refuse this one or give other colours, so it gets Pillow's pixels in a raw file.
        from_pixels(images.take(np.array([index]))[0]).save(file := io.BytesIO(), "PPM")
        original = file.getvalue(), images.size
    data, size = original
    corners = np.reshape(crop_box(size, images.size), (2, 2)) / size
    start, end = corners[:, ::-1].astype(np.float32)
    return np.frombuffer(data, np.uint8), start.copy(), end.copy()


def _batches(images: Images, order: Order, first: int) -> Iterator[list[list[np.ndarray]]]:
    for step in itertools.count(first):
        samples = [_sample(images, index) for index in order.rows(step, 1)[0]]
        yield [list(column) for column in zip(*samples, strict=True)]


def _pipeline(images: Images, order: Order, device: torch.device, first: int) -> Any:
    on_gpu = device.type == "cuda"
    pipeline = Pipeline(
        order.per_rank, min(hardware.cores(), _MOST_THREADS), device.index if on_gpu else None
    )
    with pipeline:
        # relfast's own order feeds it, so shards and restarts are those of the other loaders.
        files, start, end = fn.external_source(_batches(images, order, first), num_outputs=3)
        colours = types.DALIImageType.GRAY if images.channels == 1 else types.DALIImageType.RGB
        decoded = fn.decoders.image(files, device="mixed" if on_gpu else "cpu", output_type=colours)
        pipeline.set_outputs(
            fn.resize(
                decoded,
                size=images.size[::-1],
                roi_start=start,
                roi_end=end,
                roi_relative=True,
                interp_type=types.DALIInterpType.INTERP_LANCZOS3,
                antialias=True,
            )
        )
    pipeline.build()
    return pipeline


class Dali(Streamed):
    _pipeline: Any = None
    _expected: int | None = None
    _warned = False

    def _fetch(self, step: int) -> Tensor:
        device = self._buffer.device
        if step != self._expected:
            self._pipeline = _pipeline(self._images, self._order, device, step)
        try:
            (batch,) = self._pipeline.run(torch.cuda.current_stream() if device.type == "cuda" else None)
        except RuntimeError as error:
            # One file that only Pillow can decode must not end the run. A new pipeline takes the next step.
            if device.type == "cuda":
                torch.cuda.synchronize()  # Raises, if it was the GPU that failed.
            if not self._warned:
                self._warned, cause = True, " ".join(str(error).split())[:300]
                logging.getLogger("relfast").warning(
                    "relfast: Pillow decodes the batches that DALI cannot: %s", cause
                )
            self._expected = None
            return self._from_host(step)
        self._expected = step + 1
        return torch.from_dlpack(batch.as_tensor())
