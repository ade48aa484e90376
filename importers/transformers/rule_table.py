"""The built-in rules for transformers. Each is imported when a pipeline first needs it."""

_RULES = {
    "composition:trace_pipeline": "sklearn.Pipeline imblearn.Pipeline",
    "composition:trace_column_transformer": "sklearn.ColumnTransformer",
    "composition:trace_feature_union": "sklearn.FeatureUnion",
    "composition:trace_selector": "sklearn.SelectorMixin",
    "scaling:trace_standard_scaler": "sklearn.StandardScaler",
    "scaling:trace_robust_scaler": "sklearn.RobustScaler",
    "scaling:trace_min_max_scaler": "sklearn.MinMaxScaler",
    "scaling:trace_max_abs_scaler": "sklearn.MaxAbsScaler",
    "scaling:trace_projection": "sklearn.PCA sklearn.IncrementalPCA sklearn.TruncatedSVD",
    "encoding:trace_binarizer": "sklearn.Binarizer",
    "encoding:trace_discretizer": "sklearn.KBinsDiscretizer",
    "encoding:trace_encoder": "sklearn.OneHotEncoder sklearn.OrdinalEncoder sklearn.TargetEncoder",
    "encoding:trace_imputer": "sklearn.SimpleImputer",
    "encoding:trace_missing_indicator": "sklearn.MissingIndicator",
    "nonlinear:trace_power_transformer": "sklearn.PowerTransformer",
    "nonlinear:trace_quantile_transformer": "sklearn.QuantileTransformer",
    "nonlinear:trace_spline_transformer": "sklearn.SplineTransformer",
    "functions:trace_function_transformer": "sklearn.FunctionTransformer",
    "category_encoders:trace_encoder": (
        "category_encoders.BaseEncoder category_encoders.SummaryEncoder"
    ),
    "feature_engine:trace_step": (
        "feature_engine.GetFeatureNamesOutMixin feature_engine.SklearnTransformerWrapper"
    ),
}
BUILTIN_RULES = {
    key: f"{__package__}.{rule}" for rule, keys in _RULES.items() for key in keys.split()
}
