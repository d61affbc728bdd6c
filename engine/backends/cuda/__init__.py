"""The CUDA backend: kernels compiled by NVRTC through CuPy, and one graph replay for each step."""
