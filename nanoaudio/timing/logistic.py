"""Logistic regression from few examples."""

import numpy as np

_NEWTON_STEPS = 20


def fit(cues: np.ndarray, outcomes: np.ndarray, usual: np.ndarray, firmness: float) -> np.ndarray:
    """The weights, under a normal prior around the usual ones whose precision is `firmness`."""
    weights = np.zeros_like(usual)
    for _ in range(_NEWTON_STEPS):
        p = (1 + np.tanh(cues @ weights / 2)) / 2
        curvature = (cues.T * p * (1 - p)) @ cues + firmness * np.eye(len(usual))
        weights += np.linalg.solve(curvature, cues.T @ (outcomes - p) + firmness * (usual - weights))
    return weights
