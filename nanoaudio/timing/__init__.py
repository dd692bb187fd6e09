"""When things were said: the path of labels through frames, and the words, sentences and subtitles along it."""
