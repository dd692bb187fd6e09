"""Importing this stops commands from drawing their pictures, which takes longer than most tests."""

from nanoaudio import plots

real_curves = plots.curves
real_overview = plots.overview
plots.overview = lambda file, *_: file.write(b"not drawn")
plots.curves = lambda file, rows: file.write(b"not drawn")
