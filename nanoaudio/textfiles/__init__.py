"""Read text, tables and YAML the way people, Windows and spreadsheets save them."""

from nanoaudio.textfiles.flat_yaml import read_settings
from nanoaudio.textfiles.lines import read_lines
