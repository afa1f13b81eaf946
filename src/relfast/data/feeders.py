"""How a step's images reach the device. Call `seek` before each step, and `next` inside it."""

from abc import ABC, abstractmethod
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from relfast.data.images import Images
from relfast.data.order import Order
from relfast.system.feed import Feed

_STEPS_AHEAD = 4


class Resident:
    """Holds the images on the device, so that a step's batches are one gather."""

    def __init__(self, images: Images, order: Order, device: torch.device) -> None:
        self._images = _empty(images, images.count, device)
        start = 0
        for batch in images.batches():
            self._images[start : start + len(batch)] = batch.permute(0, 2, 3, 1)
            start += len(batch)
        self._indices = Feed(order.rows, device)

    def seek(self, step: int) -> None:
        self._indices.seek(step)

    def next(self) -> Tensor:
        """All of one step's images: uint8, N×C×H×W, channels-last."""
        return self._images.index_select(0, self._indices.next()).permute(0, 3, 1, 2)


def _empty(images: Images, count: int, device: torch.device) -> Tensor:
    shape = (count, images.size.height, images.size.width, images.channels)
    return torch.empty(shape, dtype=torch.uint8, device=device)


class Streamed(ABC):
    """Fills one buffer before each step. A captured step reads it wherever its images came from."""

    def __init__(self, images: Images, order: Order, device: torch.device) -> None:
        self._images, self._order = images, order
        self._buffer = _empty(images, order.per_rank, device)
        self._filled = torch.cuda.Event() if device.type == "cuda" else None
        self._in_flight: Tensor | None = None

    @abstractmethod
    def _fetch(self, step: int) -> Tensor:
        """The step's images, N×H×W×C, on any device."""

    def _from_host(self, step: int) -> Tensor:
        images = torch.from_numpy(self._images.take(self._order.rows(step, 1)[0]))
        if not self._buffer.is_cuda:
            return images
        with torch.cuda.device(self._buffer.device):  # A new thread would start on the first GPU.
            return images.pin_memory()

    def seek(self, step: int) -> None:
        # The last copy's source is kept until it is done, which also keeps the host one step ahead at most.
        if self._filled:
            self._filled.synchronize()
        self._in_flight = self._fetch(step)
        self._buffer.copy_(self._in_flight, non_blocking=True)
        if self._filled:
            self._filled.record()

    def next(self) -> Tensor:
        return self._buffer.permute(0, 3, 1, 2)


class Cached(Streamed):
    """Reads the coming steps' images from the disk, on other threads."""

    def __init__(self, images: Images, order: Order, device: torch.device) -> None:
        super().__init__(images, order, device)
        self._threads = ThreadPoolExecutor(_STEPS_AHEAD if device.type == "cuda" else 1)
        self._coming: dict[int, Future[Tensor]] = {}

    def _fetch(self, step: int) -> Tensor:
        self._coming = {
            number: self._coming.get(number) or self._threads.submit(self._from_host, number)
            for number in range(step, step + _STEPS_AHEAD + 1)
        }
        return self._coming.pop(step).result()


class Asked(Streamed):
    """Asks a Dataset at every step, with a seed for its random transforms that follows from the step."""

    def _fetch(self, step: int) -> Tensor:
        assert self._images.ask
        return torch.from_numpy(self._images.ask(self._order.rows(step, 1)[0], [*self._order.key, step]))
