"""Scoring the model on held-out data, beside scikit-learn's calibration."""

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import log_loss, roc_auc_score
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error

ROWS = {
    "raw": "before calibration",
    "shifted": "down-sampling undone",
    "calibrated": "after calibration",
    "isotonic": "scikit-learn, isotonic",
    "sigmoid": "scikit-learn, sigmoid",
}


class GivenLogits(ClassifierMixin, BaseEstimator):
    """A classifier whose one feature is its logit, for scikit-learn to calibrate."""

    def fit(self, logits: np.ndarray, labels: np.ndarray) -> "GivenLogits":
        self.classes_ = np.unique(labels)
        return self

    def decision_function(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, 0]

    def predict(self, logits: np.ndarray) -> np.ndarray:
        return logits[:, 0] > 0


def calibrate_with_sklearn(method: str, logits: Tensor, labels: Tensor, unseen: Tensor) -> Tensor:
    """Fit a calibration to ``logits`` and ``labels``, and apply it to the ``unseen`` logits."""
    calibration = CalibratedClassifierCV(GivenLogits(), method=method, ensemble=False)
    calibration.fit(logits[:, None].numpy(force=True), labels.numpy(force=True))
    return torch.tensor(calibration.predict_proba(unseen[:, None].numpy(force=True))[:, 1])


def score(probabilities: Tensor, labels: Tensor) -> dict[str, float]:
    probabilities, labels = probabilities.cpu().double(), labels.cpu().long()
    return {
        "auc": float(roc_auc_score(labels, probabilities)),
        "log_loss": float(log_loss(labels, probabilities)),
        "ece": float(binary_calibration_error(probabilities, labels, n_bins=15)),
    }


def print_scores(scores: dict[str, dict[str, float]]) -> None:
    print(f"{'held-out examples':24}{'AUC':>8}{'log loss':>10}{'calibration error':>19}")
    for key, row in scores.items():
        print(f"{ROWS[key]:24}{row['auc']:8.4f}{row['log_loss']:10.4f}{row['ece']:19.4f}")
