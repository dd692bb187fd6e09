"""What a recogniser knows of its language beside its weights: texts, their weights, and where utterances end."""
