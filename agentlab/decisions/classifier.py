"""A small text classifier that is fitted lazily. A replay does not fit it."""

import asyncio
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

import numpy as np

from agentlab.cases.case import Case
from agentlab.decisions import thresholds
from agentlab.errors import ModelUnavailable
from agentlab.flows import Outcome, success
from agentlab.memory import embeddings
from agentlab.plain import compute_digest, digest_value, to_data, to_text
from agentlab.run import Run
from agentlab.run.effects import execute_effect
from agentlab.trace import Span

Examples = Iterable[Case | tuple[Any, Any]]
_FOLD_COUNT = 5
_CONFIDENCE_SCALE = 1000  # Confidence is recorded as an integer number of thousandths.


def _encode_label(label: Any) -> str:
    """Return `label` as text, with its digest if the text omits some of its state."""
    if isinstance(label, str) or digest_value(label) == compute_digest(to_data(label)):
        return to_text(label)
    return f"{to_data(label)} {digest_value(label)}"


def to_labelled_pairs(examples: Examples) -> list[tuple[str, Any]]:
    """Return the distinct pairs of input text and label in `examples`."""
    items = examples.items() if isinstance(examples, Mapping) else examples
    pairs = [
        (example.input, example.expected) if isinstance(example, Case) else example
        for example in items
    ]
    # Duplicates would inflate the sample size.
    distinct = {(to_text(text), _encode_label(label)): label for text, label in pairs}
    return [(text, label) for (text, _), label in distinct.items()]


class Classifier:
    """A step: `await classifier(run, text)` gives `success(label, confidence)`.

    Args:
        examples: Cases, or pairs of input and label.
        embed: A function from texts to vectors, or None for TF-IDF. "auto" is MiniLM, if the
            `embeddings` extra is installed.
    """

    def __init__(
        self, examples: Examples, *, embed: embeddings.Embed | Literal["auto"] | None = "auto"
    ) -> None:
        pairs = to_labelled_pairs(examples)
        self.__name__ = "classifier"
        self.size = len(pairs)
        self._texts = [text for text, _ in pairs]
        self._labels = {_encode_label(label): label for _, label in pairs}
        self._targets = np.array([_encode_label(label) for _, label in pairs])
        if len(self._labels) < 2:
            raise ValueError("A classifier needs examples of at least two labels.")
        self._embed = embeddings.resolve_embed_function(embed)
        self._lock = threading.Lock()
        self._thresholds: dict[str, int] = {}
        self._identity = compute_digest(
            [self._texts, self._targets.tolist(), embeddings.get_embed_identity(embed)]
        )

    async def __call__(self, run: Run, given: Any) -> Outcome[Any]:
        return (await self.predict(run, [given]))[0]

    async def predict(self, run: Run, inputs: Iterable[Any]) -> list[Outcome[Any]]:
        """Return `success(label, confidence)` for each of `inputs`, as one effect of `run`."""
        texts = [to_text(value) for value in inputs]

        async def classify_texts(_: Span) -> list[list[Any]]:
            if "_fitted_pipeline" not in vars(self):
                await self._run_training(run, lambda: self._fitted_pipeline)
            return await asyncio.to_thread(self._predict_texts, texts)

        recorded = await self._record_effect(run, "classify", texts, classify_texts)
        return [
            success(self._labels[label], thousandths / _CONFIDENCE_SCALE)
            for label, thousandths in recorded
        ]

    async def threshold(self, run: Run, margin: float, held_out: Examples | None = None) -> float:
        """Return the lowest confidence at which the error rate's upper bound is under `margin`.

        Args:
            run: The run that records the result.
            margin: The fraction of all cases that may be misclassified.
            held_out: The evaluation examples. The default is cross-validation.
        """
        pairs = None if held_out is None else to_labelled_pairs(held_out)

        def select_threshold() -> int:
            if pairs is None:
                predictions = self._predict_out_of_fold()
                expected = list(self._targets)
            else:
                predictions = self._predict_texts([text for text, _ in pairs])
                expected = [_encode_label(label) for _, label in pairs]
            labels, thousandths = map(np.array, zip(*predictions, strict=True))
            table = thresholds.compute_differences(
                thousandths / _CONFIDENCE_SCALE, -1.0 * (labels != expected), len(expected)
            )
            return round(thresholds.find_lowest_threshold(table, margin) * _CONFIDENCE_SCALE)

        request = [margin, digest_value(pairs)]

        async def get_threshold(_: Span) -> int:
            if (key := compute_digest(request)) not in self._thresholds:
                self._thresholds[key] = await self._run_training(run, select_threshold)
            return self._thresholds[key]

        return (
            int(await self._record_effect(run, "choose threshold", request, get_threshold))
            / _CONFIDENCE_SCALE
        )

    async def _record_effect(
        self, run: Run, name: str, request: Any, function: Callable[[Span], Awaitable[Any]]
    ) -> Any:
        return await execute_effect(
            run, Span("value", name, input=[self._identity, request]), function
        )

    async def _run_training(self, run: Run, function: Callable[[], Any]) -> Any:
        def call_with_lock() -> Any:
            with self._lock:
                return function()

        with run.state.clock.paused():  # Exclude training from the trial's latency.
            return await asyncio.to_thread(call_with_lock)

    @cached_property
    def _fitted_pipeline(self) -> tuple[Any, Any, Any]:
        """The function from texts to features, the examples' features, and the model."""
        try:
            from sklearn.feature_extraction.text import TfidfVectorizer
        except ImportError:
            raise ModelUnavailable(
                'A classifier needs its extra: pip install ".[classifier]".'
            ) from None
        embed: Any = self._embed
        if embed is None:  # Character n-grams need no word boundaries and tolerate typos.
            vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 4), sublinear_tf=True)
            embed = vectorizer.set_params(max_features=20_000).fit(self._texts).transform
        features = embed(self._texts)
        features = np.asarray(features) if isinstance(features, list) else features
        return embed, features, _fit_regression(features, self._targets)

    def _predict_texts(self, texts: list[str]) -> list[list[Any]]:
        embed, _, model = self._fitted_pipeline
        return _predict_labels(model, embed(texts)) if texts else []

    def _predict_out_of_fold(self) -> list[list[Any]]:
        # Identical texts share a fold, to prevent leakage from training to test data.
        label_counts: Counter[str] = Counter()
        fold_by_text: dict[str, int] = {}
        for text, label in zip(self._texts, self._targets, strict=True):
            if text not in fold_by_text:
                fold_by_text[text] = label_counts[label] % _FOLD_COUNT
                label_counts[label] += 1
        folds = np.array([fold_by_text[text] for text in self._texts])
        features = self._fitted_pipeline[1]
        predictions: list[list[Any]] = [["", 0]] * self.size
        for fold in set(folds):
            test_indexes = np.flatnonzero(folds == fold)
            train_indexes = np.flatnonzero(folds != fold)
            if len(set(self._targets[train_indexes])) > 1:
                model = _fit_regression(features[train_indexes], self._targets[train_indexes])
                for index, prediction in zip(
                    test_indexes, _predict_labels(model, features[test_indexes]), strict=True
                ):
                    predictions[index] = prediction
        return predictions


def _fit_regression(features: Any, targets: Any) -> Any:
    from sklearn.linear_model import LogisticRegression

    solver = "lbfgs" if isinstance(features, np.ndarray) else "newton-cg"  # faster on TF-IDF
    return LogisticRegression(C=30, max_iter=300, solver=solver).fit(features, targets)


def _predict_labels(model: Any, features: Any) -> list[list[Any]]:
    probabilities = model.predict_proba(features)
    best = zip(model.classes_[probabilities.argmax(axis=1)], probabilities.max(axis=1), strict=True)
    return [[str(label), int(probability * _CONFIDENCE_SCALE)] for label, probability in best]
