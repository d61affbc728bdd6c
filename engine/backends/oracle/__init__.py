"""Each operation in plain NumPy: the twin that every kernel is tested against. It is not a serving path.

Sums are taken in float64, so a kernel's distance from the oracle is the kernel's own rounding.
"""

from engine.backends.oracle.device import OracleDevice, quantise
from engine.backends.oracle.sampling import uniform

__all__ = ["OracleDevice", "quantise", "uniform"]
