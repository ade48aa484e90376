"""Proved explanations, counts and verification for trained models.

Names load on first use, so that importing the package and asking for `--help` stay quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import InputError, SolverError, SufficitError, TimeLimitError, UnsupportedError

if TYPE_CHECKING:
    from .importers.files import load
    from .interface.certificates.checking import check_certificate
    from .interface.explainer import Explainer
    from .interface.sparse import SparseExplainer, sparse_explanation, sparse_fit
    from .interface.verification import verify
    from .models.native.diagram import DecisionDiagram
    from .models.native.mlp import MLP, Perceptron
    from .reductions.counterfactuals.ranking import Ranking
    from .reductions.counting.result import Count, ProbableReason
    from .reductions.results import Change, Check, Reason
    from .reductions.verification.ranges import Range
    from .reductions.verification.robustness import Radius

_MODULE_BY_NAME = {
    "Change": "reductions.results",
    "Check": "reductions.results",
    "Count": "reductions.counting.result",
    "DecisionDiagram": "models.native.diagram",
    "Explainer": "interface.explainer",
    "MLP": "models.native.mlp",
    "Perceptron": "models.native.mlp",
    "ProbableReason": "reductions.counting.result",
    "SparseExplainer": "interface.sparse",
    "Radius": "reductions.verification.robustness",
    "Range": "reductions.verification.ranges",
    "Ranking": "reductions.counterfactuals.ranking",
    "Reason": "reductions.results",
    "check_certificate": "interface.certificates.checking",
    "load": "importers.files",
    "sparse_explanation": "interface.sparse",
    "sparse_fit": "interface.sparse",
    "verify": "interface.verification",
}
__all__ = [
    "MLP", "Change", "Check", "Count", "DecisionDiagram", "Explainer", "InputError", "Perceptron",
    "ProbableReason", "Radius", "Range", "Ranking", "Reason", "SolverError", "SparseExplainer",
    "SufficitError", "TimeLimitError", "UnsupportedError", "check_certificate", "load",
    "sparse_explanation",
    "sparse_fit", "verify",
]  # fmt: skip


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
