"""The outlier detector behind `plausible=`."""

from typing import Any

from ..errors import InputError, UnsupportedError
from ..models.classifier import Classifier, ModelSource
from ..models.features import FeatureSpace
from .comparison import import_second_model, merge_spaces
from .statistics import select_model_columns


def fit_detector(space: FeatureSpace, data: Any) -> Any:
    """Fit an `IsolationForest(random_state=0)` on the columns that the model reads."""
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import IsolationForest
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    frame, forest = select_model_columns(space, data), IsolationForest(random_state=0)
    ignored = {space.names[feature] for feature in space.ignored}
    indices = [index for index, name in enumerate(frame) if name not in ignored]
    numeric = [index for index in indices if frame.dtypes.iloc[index].kind in "iufb"]
    if len(numeric) == frame.shape[1]:
        return forest.fit(frame)
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    categorical = sorted(set(indices) - set(numeric))
    columns = make_column_transformer(("passthrough", numeric), (encoder, categorical))
    return make_pipeline(columns, forest).fit(frame)


def import_detector(detector: Any, space: FeatureSpace) -> ModelSource:
    final_step = detector.steps[-1][1] if hasattr(detector, "steps") else detector
    if "IsolationForest" not in (kind.__name__ for kind in type(final_step).__mro__):
        raise InputError(
            "plausible must be True, False, or a fitted IsolationForest or Pipeline that ends in "
            f"one, not {detector!r}"
        )
    return import_second_model(detector, space)


def lower_detector(source: ModelSource, space: FeatureSpace) -> Classifier:
    if (
        merge_spaces(space, source.space).labels != space.labels
        or space.ignored - source.space.ignored
    ):
        raise UnsupportedError(
            "the IsolationForest in plausible= reads a column that the model drops, or one-hot "
            "encodes a column that the model reads as a number"
        )
    return source.lower(space)
