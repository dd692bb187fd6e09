"""What infer.py does with a trained model. Start at model.py."""
