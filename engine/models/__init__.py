"""Architectures, as short compositions of shared layers. They hold no loop over steps and no allocation."""
