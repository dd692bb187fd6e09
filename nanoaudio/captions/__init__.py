"""What only train_caption.py needs."""
