"""The CPU store: Cython kernels, and the Python that drives them."""
