"""Implements each operation in plain NumPy, as the reference (the oracle) that every kernel is tested against.

It is not used for serving. Sums are taken in float64, so any difference from it is the kernel's own rounding.
"""

from engine.backends.oracle.device import OracleDevice, quantise

__all__ = ["OracleDevice", "quantise"]
