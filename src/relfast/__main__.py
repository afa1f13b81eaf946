"""The `relfast` command. `relfast train` is `python -m relfast.train`, and so on."""

import runpy
import sys
from importlib.metadata import version

from relfast.cli import command
from relfast.system.errors import unknown

COMMANDS = {
    "train": "train a generator on your images, or continue a run",
    "sample": "draw pictures and films with a run's generator",
    "project": "find the generator's nearest picture to each of your photos",
    "evaluate": "score a run, or one set of images against another",
    "plot": "lay runs' curves over each other",
    "export": "write a generator as an ONNX file",
    "info": "print versions and devices, and check them",
}


def _dispatch() -> None:
    name, *flags = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print("usage: relfast COMMAND [flags]\n\nTrain a GAN on your own images, and use it.\n\ncommands:")
        for each, summary in COMMANDS.items():
            print(f"  {each:10}{summary}")
        print("\n`relfast COMMAND --help` lists a command's flags.")
    elif name == "--version":
        print(f"relfast {version('relfast')}")
    elif name in COMMANDS:
        sys.argv[1:] = flags
        runpy.run_module(f"relfast.{name}", run_name="__main__")
    else:
        raise unknown("command", name, COMMANDS)


def main() -> None:
    command.run(_dispatch)


if __name__ == "__main__":
    main()
