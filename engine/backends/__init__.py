"""Devices that run programs: the CPU through C kernels, and plain NumPy as the oracle for every kernel."""
