"""Lets a benchmark take relfast.train's flags."""

from relfast import command
from relfast.config import Config
from relfast.training import plan


def planned(*flags: str) -> plan.Plan:
    parser = command.Parser("relfast.train", None)
    parser.add_settings(Config)
    return plan.make(vars(parser.parse_args(flags)), None)
