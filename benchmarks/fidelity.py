"""Compares relfast's scores, and their times, with torch-fidelity's on the same images and weights.

Without --weights both get the same random ones, which shows that they agree and gives no real FID.
"""

import contextlib
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch_fidelity
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

from benchmarks.report import markdown
from relfast.cli import command
from relfast.data.images import Images
from relfast.data.opening import open_source
from relfast.data.prepare import prepare
from relfast.scores import inception
from relfast.scores.comparison import Comparison
from relfast.system import downloads, hardware

THEIR_NAMES = {
    "fid": "frechet_inception_distance",
    "kid": "kernel_inception_distance_mean",
    "is": "inception_score_mean",
    "precision": "precision",
    "recall": "recall",
}


class Pictures(torch.utils.data.Dataset):
    def __init__(self, images: np.ndarray) -> None:
        self._images = torch.from_numpy(images).permute(0, 3, 1, 2)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._images[index]


def random_inception(path: Path, images: np.ndarray) -> Path:
    """Its batch norms are fitted to these images. Otherwise every image would get the same features."""
    torch.manual_seed(0)
    with mock.patch.object(torch, "load"), mock.patch.object(torch.nn.Module, "load_state_dict"):
        network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], "none")
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            layer.bias.fill_(1)  # Nearly linear, so that rounding is not magnified from layer to layer.
    network.fc.weight.mul_(10)
    network.train()(torch.from_numpy(images).permute(0, 3, 1, 2))
    torch.save(network.state_dict(), path)
    return path


def standing_in(weights: Path) -> contextlib.AbstractContextManager[Any]:
    """Lets these weights pass for the standard ones."""
    return mock.patch.object(inception, "SHA256", downloads.sha256(weights))


def theirs(
    reals: np.ndarray, fakes: np.ndarray, weights: Path, device: torch.device, **options: Any
) -> dict[str, float]:
    found = torch_fidelity.calculate_metrics(
        input1=Pictures(fakes),
        input2=Pictures(reals),
        **dict.fromkeys(["fid", "kid", "isc", "prc"], True),
        cuda=device.type == "cuda",
        verbose=False,
        kid_subset_size=min(1000, len(reals), len(fakes)),
        feature_extractor="inception-v3-compat",
        feature_extractor_weights_path=str(weights),
        **options,
    )
    return {name: found[key] for name, key in THEIR_NAMES.items()}


def main() -> None:
    parser = command.Parser("benchmarks.fidelity", __doc__)
    parser.add_argument("data", help="colour images, as for relfast.train")
    parser.add_argument("--images", type=int, default=500, help="in each of the two sets")
    parser.add_argument("--weights", type=Path)
    args = parser.parse_args()
    source, device = open_source(args.data), hardware.choose_device("auto")
    hardware.prepare(device)
    reals, fakes = np.split(prepare(source, source.size, 3)[0].take(np.arange(2 * args.images)), 2)
    fakes[::2] //= 2  # So that the sets differ.
    with tempfile.TemporaryDirectory() as folder:
        weights = args.weights or random_inception(Path(folder, "random.pth"), reals[:16])
        start = time.perf_counter()
        with standing_in(weights):
            ours = Comparison(list(THEIR_NAMES), device, str(weights)).results(
                Images.of(reals), Images.of(fakes), None
            )
        middle = time.perf_counter()
        expected = theirs(reals, fakes, weights, device)
        end = time.perf_counter()
    rows = [[line["metric"], f"{line['score']:.7g}", f"{expected[line['metric']]:.7g}"] for line in ours]
    print(
        markdown(
            ["", "relfast", "torch-fidelity"],
            [*rows, ["seconds", f"{middle - start:.1f}", f"{end - middle:.1f}"]],
        )
    )


if __name__ == "__main__":
    command.run(main)
