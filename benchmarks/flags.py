"""Lets a benchmark take relfast.train's flags."""

from relfast.cli import command
from relfast.recipes.config import Config
from relfast.runs import plan


def planned(*flags: str) -> plan.Plan:
    parser = command.Parser("relfast.train", None)
    parser.add_settings(Config)
    return plan.make(vars(parser.parse_args(flags)), None)
