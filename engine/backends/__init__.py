"""Devices that run programs: the CPU, CUDA cards, and plain NumPy as the oracle for every kernel."""
