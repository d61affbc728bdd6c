"""`make gpu-check`: all that only a real card can show, in one run of under 8 minutes, with no network.

`__main__` lists the stages, and `stages` runs each as a process. Both need only the standard library, so they can
report whatever else is missing. A stage prints its findings, ends with a one-line verdict, and exits 0, 1 or SKIPPED.
"""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SKIPPED = 77
REHEARSING = os.environ.get("REAL_GPU") != "1"  # On the emulator, at tiny shapes.
