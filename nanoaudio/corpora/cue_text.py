from nanoaudio.corpora.speakers import take_names as without_speakers  # noqa: F401
