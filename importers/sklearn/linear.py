"""scikit-learn's linear models and GLMs."""

from functools import partial
from typing import Any

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.linear_model._base import LinearClassifierMixin

from ...models.decision import Argmax
from ...models.link import IDENTITY, IncreasingStage, Link, make_affine, make_sigmoid
from ...models.network import Layer
from ...runtime.arrays import Floats
from ..estimators.adapter import DECISION, PREDICTION, PROBABILITY
from ..estimators.network_lowering import NetworkAdapter, make_layer, to_dense
from ..estimators.registry import check_not_overridden
from ..tabular.values import get_float_dtype
from .losses import read_inverse_link


class LinearAdapter(NetworkAdapter):
    def check_supported(self) -> None:
        binarizer = getattr(self.model, "_label_binarizer", None)
        is_multilabel = binarizer is not None and binarizer.y_type_.startswith("multilabel")
        if is_multilabel or (not self.classes and len(self.read_layers()[0].bias) > 1):
            raise self.make_multioutput_error()

    @property
    def n_features(self) -> int:
        return int(getattr(self.model, "n_features_in_", None) or self.model.coef_.shape[-1])

    def read_layers(self) -> list[Layer]:
        return [make_layer(np.atleast_2d(to_dense(self.model.coef_)).T, self.model.intercept_)]

    def get_compute_dtype(self, table: Any) -> np.dtype[Any]:
        return get_float_dtype(table, self.model.coef_.dtype)

    def get_links(self, dtype: Any) -> dict[str, Link]:
        if self.classes:
            return _get_classifier_links(self.model, dtype)
        loss = getattr(self.model, "_base_loss", None)
        return {PREDICTION: IDENTITY if loss is None else read_inverse_link(loss, dtype)}


def _get_classifier_links(model: Any, dtype: Any) -> dict[str, Link]:
    links, loss = {DECISION: IDENTITY}, model.loss if isinstance(model, SGDClassifier) else None
    if loss == "log_loss" or isinstance(model, LogisticRegression | LinearDiscriminantAnalysis):
        links[PROBABILITY] = make_sigmoid(dtype)
    elif loss == "modified_huber":
        clip = IncreasingStage(partial(np.clip, a_min=0.0, a_max=1.0))
        links[PROBABILITY] = make_affine(0.5, 0.5, dtype).compose(clip)
    return links


class LinearKernelAdapter(LinearAdapter):
    """A support vector machine, which sums over its support vectors instead of using `coef_`."""

    rule = Argmax(zero_is_positive=True)

    def check_supported(self) -> None:
        if self.model.kernel != "linear":
            option = f"with kernel={self.model.kernel!r}"
            raise self.make_unsupported_error(option, "use LinearSVC, LinearSVR or an MLP")
        if len(self.classes) > 2:
            option = "with one-against-one votes among many classes"
            raise self.make_unsupported_error(option, "use LinearSVC")

    def get_error_weights(self) -> Floats:
        duals, vectors = to_dense(self.model.dual_coef_)[0], to_dense(self.model.support_vectors_)
        terms = np.append(np.abs(duals) @ np.abs(vectors), np.abs(self.model.intercept_))
        return np.asarray(terms * 2 * (sum(vectors.shape) + 2))


class OneVsRestAdapter(NetworkAdapter):
    """One linear classifier for each class, or a single one for two classes."""

    def check_supported(self) -> None:
        if self.model.multilabel_:
            raise self.make_multioutput_error()
        for member in self.model.estimators_:
            if not isinstance(member, LinearClassifierMixin):
                option = f"over {type(member).__name__}"
                raise self.make_unsupported_error(option, "use LogisticRegression or LinearSVC")
            check_not_overridden(member, LinearClassifierMixin)

    def read_layers(self) -> list[Layer]:
        members = self.model.estimators_
        weights = np.column_stack([to_dense(member.coef_).ravel() for member in members])
        return [make_layer(weights, np.hstack([member.intercept_ for member in members]))]

    def get_compute_dtype(self, table: Any) -> np.dtype[Any]:
        return get_float_dtype(table, self.model.estimators_[0].coef_.dtype)

    def get_links(self, dtype: Any) -> dict[str, Link]:
        return _get_classifier_links(self.model.estimators_[0], dtype)
