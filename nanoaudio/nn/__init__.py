"""Layers, spectra, fast kernels, int8, and the hardware that they run on."""
