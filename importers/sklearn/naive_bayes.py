"""Naive Bayes on discrete features, whose joint log-likelihood is linear in an encoding of them."""

from typing import Any

import numpy as np
from sklearn.preprocessing import Binarizer, OneHotEncoder

from ...models.link import IncreasingStage, Link, get_eps, make_sigmoid
from ...models.network import Layer
from ...runtime.arrays import Floats
from ..estimators.adapter import PROBABILITY, Lowering, Preprocessing
from ..estimators.network_lowering import NetworkAdapter, make_layer
from ..tabular.columns import Column
from ..tabular.values import get_float_dtype
from ..transformers.steps import StepSequence
from ..transformers.tracer import ColumnTracer


class NaiveBayesAdapter(NetworkAdapter):
    """`MultinomialNB` and `ComplementNB`, which read their columns as they are."""

    def _make_encoding(self) -> StepSequence:
        return StepSequence([])

    def _read_log_likelihoods(self) -> tuple[Floats, Floats]:
        """Return the weights, with one column per class, and the bias."""
        has_prior = self.base_class.__name__ != "ComplementNB"
        return self.model.feature_log_prob_.T, self.model.class_log_prior_ * has_prior

    def trace_inputs(self, columns: list[Column], tracer: ColumnTracer) -> None:
        super().trace_inputs(self._make_encoding().trace(columns, None, tracer)[0], tracer)

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        return super().lower(preprocessing.append(self._make_encoding()))

    def read_layers(self) -> list[Layer]:
        weights, bias = self._read_log_likelihoods()
        if len(bias) == 2:
            weights, bias = np.diff(weights), np.diff(bias)
        return [make_layer(weights, bias)]

    def get_compute_dtype(self, table: Any) -> np.dtype[Any]:
        return get_float_dtype(table, self.model.feature_log_prob_[0].dtype)

    def get_error_weights(self) -> Floats:
        # Each class is summed on its own, and normalised by a log-sum-exp of the same magnitude.
        terms = np.abs(np.vstack(self._read_log_likelihoods())).max(axis=1)
        return np.asarray(2 * (len(terms) + 8) * terms)

    def get_links(self, dtype: Any) -> dict[str, Link]:
        normalization = IncreasingStage(np.positive, 4 * get_eps(dtype), minimum=0.0)
        return {PROBABILITY: make_sigmoid(dtype).compose(normalization)}


class BernoulliNBAdapter(NaiveBayesAdapter):
    def _make_encoding(self) -> StepSequence:
        if (threshold := self.model.binarize) is None:
            return StepSequence([])
        return StepSequence([Binarizer(threshold=threshold).fit(np.zeros((1, self.n_features)))])

    def _read_log_likelihoods(self) -> tuple[Floats, Floats]:
        log_one = self.model.feature_log_prob_
        log_zero = np.log(1 - np.exp(log_one))
        return (log_one - log_zero).T, self.model.class_log_prior_ + log_zero.sum(axis=1)


class CategoricalNBAdapter(NaiveBayesAdapter):
    def _make_encoding(self) -> StepSequence:
        categories = [np.arange(count) for count in self.model.n_categories_]
        encoder = OneHotEncoder(categories=categories)
        return StepSequence([encoder.fit(np.zeros((1, self.n_features), np.int64))])

    def _read_log_likelihoods(self) -> tuple[Floats, Floats]:
        return np.hstack(self.model.feature_log_prob_).T, self.model.class_log_prior_
