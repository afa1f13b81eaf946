"""Train a relativistic GAN. Naming an existing run with --out continues it."""

import json
import time
from collections.abc import Sequence

from relfast.cli import command, train_flags
from relfast.losses.names import CustomLoss
from relfast.recipes.own import Own
from relfast.runs import plan, report, session
from relfast.runs.folder import RunFolder
from relfast.system import clock, console, world

_TO_SAVE_MEMORY = "Split the batch with --micro-batch, or use --loader cache. A new run can also lower --size"


@console.forgiving()
def main(argv: Sequence[str] | None = None, custom_loss: CustomLoss | None = None, age: float = 0) -> int:
    """Run the command, and return its exit status.

    `custom_loss` is what `--loss custom` means, with or without a penalty's suffix. `age` is the seconds
    that the command has already spent.
    """
    started = time.monotonic() - age
    flags = vars(train_flags.parser(__doc__).parse_args(argv))
    out, dry_run = flags.pop("out"), flags.pop("dry_run")
    folder = RunFolder(out) if out else None
    with world.join() as ranks:
        planned = plan.make(flags, folder, ranks, dry_run, Own(loss=custom_loss))
        if dry_run:
            command.note(report.preview(planned, flags, folder, ranks.size))
            print(json.dumps(report.settings(planned, ranks.size), indent=2))
            return 0
        run = session.train(planned, flags, folder, ranks, started)
    return 128 + run.signal if run.signal else 0


if __name__ == "__main__":
    command.run(lambda: main(age=time.monotonic() - clock.LOADED), _TO_SAVE_MEMORY)
