"""The estimator registry, which maps a fitted model to its adapter."""

from typing import Any

from ...errors import InputError, UnsupportedError
from ..fit_state import check_fitted
from ..overrides import find_overridden_method
from ..registry import Registry, get_class_key, get_package
from .adapter import EstimatorAdapter, Lowering, Preprocessing

_BUILT_IN = {
    "sklearn.linear:LinearAdapter": """sklearn.LinearClassifierMixin sklearn.LinearModel
        sklearn.BaseSGDRegressor sklearn._GeneralizedLinearRegressor""",
    "sklearn.linear:LinearKernelAdapter": "sklearn.SVC sklearn.NuSVC sklearn.SVR sklearn.NuSVR",
    "sklearn.linear:OneVsRestAdapter": "sklearn.OneVsRestClassifier",
    "sklearn.mlp:MLPAdapter": "sklearn.MLPClassifier sklearn.MLPRegressor",
    "sklearn.naive_bayes:NaiveBayesAdapter": "sklearn.MultinomialNB sklearn.ComplementNB",
    "sklearn.naive_bayes:BernoulliNBAdapter": "sklearn.BernoulliNB",
    "sklearn.naive_bayes:CategoricalNBAdapter": "sklearn.CategoricalNB",
    "sklearn.trees:ForestAdapter": """sklearn.DecisionTreeClassifier sklearn.DecisionTreeRegressor
        sklearn.ForestClassifier sklearn.ForestRegressor""",
    "sklearn.trees:IsolationForestAdapter": "sklearn.IsolationForest",
    "sklearn.boosted_trees:AdaBoostAdapter": "sklearn.AdaBoostClassifier",
    "sklearn.boosted_trees:GradientBoostingAdapter": "sklearn.BaseGradientBoosting",
    "sklearn.boosted_trees:HistGradientBoostingAdapter": "sklearn.BaseHistGradientBoosting",
    "sklearn.wrappers:PipelineAdapter": "sklearn.Pipeline imblearn.Pipeline",
    "sklearn.wrappers:RFEAdapter": "sklearn.RFE",
    "sklearn.wrappers:DelegatingAdapter": """sklearn.FrozenEstimator sklearn.BaseSearchCV
        sklearn.RANSACRegressor sklearn.SelfTrainingClassifier""",
    "sklearn.wrappers:ThresholdAdapter": """sklearn.FixedThresholdClassifier
        sklearn.TunedThresholdClassifierCV""",
    "sklearn.transformed_target:TransformedTargetAdapter": "sklearn.TransformedTargetRegressor",
    "sklearn.calibration:CalibrationAdapter": "sklearn.CalibratedClassifierCV",
    "sklearn.ensembles:VotingAdapter": "sklearn.VotingClassifier sklearn.VotingRegressor",
    "sklearn.ensembles:create_bagging_adapter": "sklearn.BaseBagging",
    "sklearn.ensembles:StackingAdapter": "sklearn.StackingClassifier sklearn.StackingRegressor",
    "boosting.xgboost_model:XGBoostAdapter": "xgboost.Booster xgboost.XGBModel",
    "boosting.lightgbm_model:LightGBMAdapter": "lightgbm.Booster lightgbm.LGBMModel",
    "boosting.catboost_model:CatBoostAdapter": "catboost.CatBoost",
    "boosting.ebm_model:EBMAdapter": "interpret.EBMModel",
    "onnx_pipelines.adapters:create_adapter": "onnx.ModelProto",
    "statsmodels_results:StatsmodelsAdapter": "statsmodels.ResultsWrapper statsmodels.Results",
}
ESTIMATORS: Registry[Any] = Registry(
    "sufficit.estimators",
    {
        key: f"{__name__.rsplit('.', 2)[0]}.{adapter}"
        for adapter, keys in _BUILT_IN.items()
        for key in keys.split()
    },
)
_SUPPORTED = (
    "linear models, ReLU MLPs, trees, random forests, boosted trees (scikit-learn, XGBoost, "
    "LightGBM, CatBoost, EBM) and discrete naive Bayes"
)


class UnknownAdapter(EstimatorAdapter):
    """An estimator with no adapter. Its schema can still be read."""

    @property
    def n_features(self) -> int:
        if not hasattr(self.model, "n_features_in_"):
            raise InputError(f"this {self.name} has no n_features_in_, so its inputs are unknown")
        return super().n_features

    def check_supported(self) -> None:
        raise UnsupportedError(
            f"{get_class_key(type(self.model))} is not supported, as it has no exact encoding. "
            f"Use one of the supported models: {_SUPPORTED}; or sparse_explanation, which takes "
            "any model"
        )

    def lower(self, preprocessing: Preprocessing) -> Lowering:
        raise AssertionError("check_supported rejects every model")


def is_estimator(model: Any) -> bool:
    return hasattr(model, "__sklearn_tags__") or ESTIMATORS.find(model) is not None


def create_adapter(model: Any) -> EstimatorAdapter:
    base_class, factory = ESTIMATORS.find(model) or (type(model), UnknownAdapter)
    if hasattr(model, "__sklearn_tags__") and getattr(factory, "requires_fit", True):
        check_fitted(model)
    adapter: EstimatorAdapter = factory(model)
    adapter.base_class = base_class
    return adapter


def validate_adapter(adapter: EstimatorAdapter) -> None:
    """Raise `UnsupportedError` unless the estimator and all its members can be encoded exactly."""
    check_not_overridden(adapter.model, adapter.base_class)
    for member in adapter.members:
        validate_adapter(member)
    adapter.check_supported()


def check_not_overridden(model: Any, base_class: type) -> None:
    if method := find_overridden_method(model, base_class):
        raise UnsupportedError(
            f"{get_class_key(type(model))} is not supported: it has its own {method}, and a model "
            "that does not predict as its parameters say cannot be encoded exactly. Use the class "
            f"from {get_package(base_class)}, with threshold= for a cut-off, or sparse_explanation"
        )
