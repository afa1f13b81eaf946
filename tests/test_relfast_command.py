"""The `relfast` command, and each subcommand's --help."""

import importlib
import json
import pkgutil
import re
import tomllib
from pathlib import Path

import pytest

import relfast
from relfast import train
from relfast.__main__ import COMMANDS

pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")


def run(monkeypatch, capsys, *words):
    """By the entry point that an install makes the command from."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    monkeypatch.setattr("sys.argv", ["relfast", *words])
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit) as exit:
        pkgutil.resolve_name(project["scripts"]["relfast"])()
    return exit.value.code or 0, *capsys.readouterr()


def flags_in(text):
    """Each flag's entry in a --help, on one line."""
    return {
        entry.split()[0]: " ".join(entry.split())
        for entry in re.findall(r"^  (--.*(?:\n {6}.*)?)", text, re.M)
    }


def test_it_has_a_subcommand_for_each_module_that_is_a_command(monkeypatch, capsys):
    names = [module.name for module in pkgutil.iter_modules(relfast.__path__) if module.name != "__main__"]
    commands = {name for name in names if hasattr(importlib.import_module(f"relfast.{name}"), "main")}
    status, out, _ = run(monkeypatch, capsys)
    assert status == 0
    assert set(re.findall(r"^  (\w+)", out, re.M)) == commands


def test_a_subcommand_gets_its_flags_and_a_mistake_gets_one_line(monkeypatch, capsys):
    status, out, _ = run(monkeypatch, capsys, "train", "--dry-run", "--steps=7", "--device=cpu")
    assert (status, json.loads(out)["steps"]) == (0, 7)
    assert run(monkeypatch, capsys, "trian") == (
        2,
        "",
        "error: unknown command 'trian'. Did you mean 'train'?\n",
    )
    status, _, error = run(monkeypatch, capsys, "sample", "nowhere")
    assert (status, len(error.splitlines())) == (2, 1)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_that_takes_a_value_shows_its_default(monkeypatch, capsys, name):
    _, out, _ = run(monkeypatch, capsys, name, "--help")
    switches = {"--dry-run", "--overwrite", "--interpolate", "--timelapse", "--nearest", "--json", "--check"}
    assert out.startswith(f"usage: relfast {name}")
    assert {flag for flag, entry in flags_in(out).items() if "default" not in entry} <= switches
    assert "default" in out


def test_trains_help_begins_with_eight_flags_and_gives_the_defaults_that_a_run_takes(monkeypatch, capsys):
    _, out, _ = run(monkeypatch, capsys, "train", "--help")
    first = out.split("Most runs need only these:")[1].split("\n\n")[0]
    assert list(flags_in(first)) == list(flags_in(out))[:8]
    assert list(flags_in(first))[:3] == ["--data", "--out", "--size"]
    train.main(["--dry-run", "--device=cpu"])
    settings = json.loads(capsys.readouterr().out)
    for name in ("batch_size", "optimiser", "lr_critic", "beta2", "arch", "seed"):
        assert f"default: {settings[name]}" in flags_in(out)["--" + name.replace("_", "-")]
