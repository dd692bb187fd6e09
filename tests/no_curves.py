"""Importing this stops runs from drawing their curves, which takes longer than most tests' training."""

from nanoaudio import plots

real_curves = plots.curves
plots.curves = lambda file, rows: file.write(b"not drawn")
