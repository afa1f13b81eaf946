"""The decoder's threads: from any process, with the same result, in bounded memory, and quick to stop."""

import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from relfast.data import image_file
from relfast.data.threads import Allowance, run_jobs
from tests.pictures import photo, prepared, swapping_profile, write


@pytest.fixture
def photos(monkeypatch):
    monkeypatch.setattr("relfast.system.hardware.cores", lambda: 4)
    profile = swapping_profile()  # The threads then share a colour transform too.
    for seed in range(24):
        write(f"photos/{seed}.jpg", photo(256, 192, seed), icc_profile=profile)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_many_threads_read_an_archive_as_one_reads_its_folder(photos, monkeypatch, kind):
    together = prepared(shutil.make_archive("photos", kind, "photos"))[0]
    monkeypatch.setattr("relfast.system.hardware.cores", lambda: 1)
    alone = prepared()[0]
    assert np.array_equal(together.all(), alone.all())
    assert together.fingerprint == alone.fingerprint


UNGUARDED = """
import multiprocessing
from relfast.data.prepare import prepare
from relfast.data.opening import open_source
from relfast.system.fields import Size

multiprocessing.set_start_method("spawn", force=True)
multiprocessing.current_process().daemon = True  # As in a Pool's worker, which may start no process.
print(prepare(open_source("photos"), Size(512, 512), 3)[0].count)
"""


def test_a_script_needs_no_main_guard(photos):
    Path("mine.py").write_text(UNGUARDED)
    assert subprocess.check_output([sys.executable, "mine.py"], timeout=120, text=True) == "24\n"


def test_images_that_exceed_the_allowance_are_decoded_one_at_a_time(photos, monkeypatch):
    inside, seen, fit = [], [], image_file.fit

    def watched(*arguments):
        inside.append(1)
        time.sleep(0.002)
        seen.append(len(inside))
        inside.pop()
        return fit(*arguments)

    monkeypatch.setattr(image_file, "fit", watched)
    monkeypatch.setattr(image_file, "WORKING_MEMORY", Allowance(1))
    assert prepared()[0].count == 24
    assert seen == [1] * 24


def test_ctrl_c_waits_for_no_image_and_leaves_no_pixels(photos, monkeypatch):
    first, released, finished, real = threading.Lock(), threading.Event(), [], image_file.decode

    def slow(*arguments):
        if first.acquire(blocking=False):
            signal.raise_signal(signal.SIGINT)
        finished.append(released.wait(30))
        return real(*arguments)

    monkeypatch.setattr(image_file, "decode", slow)
    with pytest.raises(KeyboardInterrupt):
        prepared()
    assert not finished
    released.set()
    assert not list(Path("cache").rglob("*.pixels*"))


def test_a_threads_error_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(run_jobs(iter([list, lambda: 1 / 0, list]), 2))
