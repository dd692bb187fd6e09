"""What the four scripts' runs share: settings, ranks, gradients, caches, logs and the run's folder."""
