"""Softmax regression on sparse binary features.

It uses SciPy, because an audit must work without the scikit-learn extra.
"""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from agentlab.loops.rules import LinearClassifier

if TYPE_CHECKING:
    from agentlab.results.statistics import Numbers

_L2_PENALTY = 0.3
_MAX_ITERATIONS = 40
_MAX_FEATURES = 3_000
_MIN_FEATURE_CASES = 2
_MIN_WEIGHT = 0.02


def fit_classifier(
    features: Sequence[Sequence[str]], labels: Sequence[str], cases: Sequence[str]
) -> LinearClassifier:
    """Fit a classifier with rounded weights, and without the features whose weights are negligible.

    `features`, `labels` and `cases` have the distinct features, label and case id of each example.
    """
    import numpy as np

    label_names, targets = np.unique(labels, return_inverse=True)
    feature_names, matrix = _build_feature_matrix(features, cases)
    bias, weights = _fit_softmax(matrix, targets, len(label_names))
    rows = zip(feature_names, weights.round(2).tolist(), strict=True)
    kept = {name: row for name, row in rows if max(map(abs, row)) >= _MIN_WEIGHT}
    return LinearClassifier(label_names.tolist(), bias.round(2).tolist(), kept)


def _build_feature_matrix(
    features: Sequence[Sequence[str]], cases: Sequence[str]
) -> tuple[list[str], Any]:
    """Return the feature names, and a sparse matrix with a row for each item of `features`.

    `cases` has each row's case id. A feature of only one case cannot generalize, and is omitted.
    """
    import numpy as np
    from scipy.sparse import csr_array

    pairs = {(name, case) for names, case in zip(features, cases, strict=True) for name in names}
    case_counts = Counter(name for name, _ in pairs)
    frequent = [name for name, count in case_counts.items() if count >= _MIN_FEATURE_CASES]
    names = sorted(frequent, key=lambda name: (-case_counts[name], name))[:_MAX_FEATURES]
    columns = {name: index for index, name in enumerate(names)}
    rows = [[columns[name] for name in row if name in columns] for row in features]
    indexes = np.array([index for row in rows for index in row], int)
    offsets = np.cumsum([0, *map(len, rows)])
    return names, csr_array((np.ones(len(indexes)), indexes, offsets), (len(rows), len(names)))


def _fit_softmax(matrix: Any, targets: Any, class_count: int) -> "tuple[Numbers, Numbers]":
    """Return the bias and weights that predict the class indexes `targets` from `matrix`."""
    import numpy as np
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    expected = np.eye(class_count)[targets]
    transposed = matrix.T.tocsr()

    def compute_loss_and_gradient(flat: "Numbers") -> "tuple[float, Numbers]":
        parameters = flat.reshape(-1, class_count)
        log_probabilities = log_softmax(matrix @ parameters[1:] + parameters[0], axis=1)
        errors = np.exp(log_probabilities) - expected
        loss = _L2_PENALTY * (flat * flat).sum() / 2 - (expected * log_probabilities).sum()
        gradient = np.vstack([errors.sum(axis=0), transposed @ errors])
        return float(loss), gradient.ravel() + _L2_PENALTY * flat

    initial = np.zeros((matrix.shape[1] + 1) * class_count)
    options = {"maxiter": _MAX_ITERATIONS, "maxcor": 5}
    result = minimize(
        compute_loss_and_gradient, initial, jac=True, method="L-BFGS-B", options=options
    )
    parameters = result.x.reshape(-1, class_count)
    return parameters[0], parameters[1:]
