"""The store on an NVIDIA GPU. Importing anything from here imports CuPy."""
