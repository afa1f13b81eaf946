"""FID and its relatives, with random weights in the standard network. No score here is a real FID."""

import hashlib
import http.server
import json
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.fidelity import random_inception, standing_in, theirs
from relfast import evaluate, scores, train
from relfast.data import demo
from relfast.runs.folder import RunFolder
from relfast.scores import inception
from relfast.system import downloads
from relfast.system.errors import UserError
from relfast.system.size import Size
from tests.helpers import RUN, error_of, losses, start

REALS, FAKES = demo.draw(Size(32, 32), 48)[:40].reshape(2, 20, 32, 32, 3)
FAKES = np.concatenate([FAKES[:14], 255 - FAKES[14:]])


@pytest.fixture(scope="module")
def weights_file(tmp_path_factory):
    return random_inception(tmp_path_factory.mktemp("weights") / "random.pth", REALS[:8])


@pytest.fixture
def weights(weights_file):
    with standing_in(weights_file):
        yield weights_file


def evaluated(capsys, *flags):
    capsys.readouterr()
    evaluate.main([*map(str, flags), "--json"])
    return {line["metric"]: line for line in map(json.loads, capsys.readouterr().out.splitlines())}


def test_every_score_matches_torch_fidelitys(weights, capsys, device):
    np.save("real.npy", REALS)
    np.save("fake.npy", FAKES)
    flags = ["--metric-weights", weights, "--device", device.type]
    ours = evaluated(capsys, "real.npy", "fake.npy", "--metric=FID,kid,is,precision,recall", *flags)
    expected = theirs(REALS, FAKES, weights, torch.device("cpu"), save_cpu_ram=True)
    assert {name: line["score"] for name, line in ours.items()} == pytest.approx(expected, rel=1e-3)
    assert 0 < ours["precision"]["score"] < 1

    # The cache's files are in pytorch-fid's format.
    alone = evaluated(capsys, "real.npy", "fake.npy", *flags)["fid"]
    (statistics,) = Path("cache/relfast/statistics").glob("*.npz")
    assert sorted(np.load(statistics)) == ["mu", "sigma"]
    from_file = evaluated(capsys, statistics, "fake.npy", *flags)["fid"]
    assert alone["score"] == from_file["score"] == pytest.approx(ours["fid"]["score"], rel=1e-5)
    assert (alone["samples"], alone["reals"], from_file["reals"]) == (20, 20, None)
    assert "gives only fid" in error_of(
        evaluate.main, [statistics, "fake.npy", "--metric=kid", *flags], capsys
    )


def test_the_last_score_and_any_that_meets_the_target_use_the_full_protocol(
    weights, data, monkeypatch, capsys
):
    np.savez("data.npz", data[:6])
    monkeypatch.setattr(scores, "FULL_SAMPLES", 5)
    # The quick score meets the target at step 2, where the full one does not, and both do at step 3.
    monkeypatch.setattr("relfast.scores.frechet.distance", mock.Mock(side_effect=[9, 4, 6, 3, 2, 8, 7, 1]))
    start(
        "--metric=auto", "--metric-weights", weights, "--eval-samples=2", "--eval-every=1", "--target-score=5"
    )
    train.main(["--out=run", "--steps=4"])
    protocols = [(x["metric"], x["score"], x["score_samples"], x["score_reals"]) for x in losses(RUN)]
    assert protocols == [("fid", 9, 2, 2), ("fid", 6, 5, 6), ("fid", 2, 5, 6), ("fid", 7, 5, 6)]
    assert "In full:  7.00, on 5 samples against 6 images" in capsys.readouterr().out


def test_a_short_run_leaves_the_full_protocol_for_evaluate(weights, data, capsys):
    start("--metric=fid", "--metric-weights", weights, "--eval-samples=2", "--steps=1")
    assert "not taken. Run: relfast evaluate" in capsys.readouterr().out
    assert RunFolder(RUN).read().config.full_score == "off"
    line = evaluated(capsys, RUN, "--samples=3")["fid"]
    assert (line["samples"], line["reals"], line["size"]) == (3, 30, "16x16")


def test_other_weights_give_no_fid_and_are_never_unpickled(weights_file, monkeypatch):
    monkeypatch.setattr(torch, "load", mock.Mock(side_effect=AssertionError))
    with pytest.raises(UserError, match="not the standard Inception"):
        scores.create("fid", torch.device("cpu"), str(weights_file))


def test_the_weights_are_those_that_torch_fidelity_names():
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    assert inception.URL == URL_INCEPTION_V3
    assert inception.URL.endswith(f"-{inception.SHA256[:8]}.pth")


BODY = b"weights" * 1000
DIGEST = hashlib.sha256(BODY).hexdigest()


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            self.send_response(404 if "missing" in self.path else 200)
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            self.wfile.write(
                BODY[:3500] if "cut" in self.path else BODY[::-1] if "wrong" in self.path else BODY
            )

        def log_message(self, *_):
            pass

    # Only this server on loopback is ever asked.
    monkeypatch.setattr(downloads, "offline", lambda: False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.url = 0, f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


def test_a_download_happens_once_and_again_if_its_file_is_damaged(server):
    paths = [downloads.fetched(f"{server.url}/w.pth", DIGEST, len(BODY)) for _ in range(2)]
    assert (paths[1].read_bytes(), server.requests) == (BODY, 1)
    paths[0].write_bytes(b"damaged")
    assert downloads.fetched(f"{server.url}/w.pth", DIGEST, len(BODY)).read_bytes() == BODY


@pytest.mark.parametrize(
    ("name", "cause"), [("wrong", "wrong digest"), ("cut", "cut short"), ("missing", "404")]
)
def test_a_bad_download_leaves_nothing_in_the_cache(server, name, cause):
    with pytest.raises(UserError, match=cause):
        downloads.fetched(f"{server.url}/{name}.pth", DIGEST, len(BODY))
    assert not list(Path("cache").rglob("*.pth*"))


def test_nothing_is_downloaded_offline(server, monkeypatch):
    monkeypatch.undo()
    with pytest.raises(UserError, match="RELFAST_OFFLINE"):
        downloads.fetched(f"{server.url}/w.pth", DIGEST, len(BODY))
    assert server.requests == 0
