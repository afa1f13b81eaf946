"""When relfast began to load. A process's own age would include a shell that had run other things first."""

import time

LOADED = time.monotonic()
