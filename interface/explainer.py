"""The public facade: one method for each query about a model."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..models.features import Name
from ..reductions.counterfactuals import minimum_change
from ..reductions.counterfactuals.options import ChangeOptions
from ..reductions.counterfactuals.ranking import Ranking, rank_features
from ..reductions.counting.result import Count, ProbableReason
from ..reductions.results import Change, Check, Reason, Result
from ..reductions.sufficient_reasons import enumeration, queries
from ..reductions.verification import ranges, robustness
from ..reductions.verification.score_monotonicity import check_score_monotone
from ..solvers.oracles.selection import SolverChoice
from .session import Session

if TYPE_CHECKING:
    import pandas as pd

type RadiusArgument = float | Mapping[Any, float]


class Explainer:
    """Answers questions about one model, with proof.

    `model` is a native model, a fitted scikit-learn estimator or Pipeline, an XGBoost or LightGBM
    model, a PyTorch module or a path. `data` gives the features' names, kinds and ranges, and
    `domains` overrides them: `{"age": (18, 90), "housing": ["own", "rent"]}`. With `threshold`, the
    second of two classes wins iff its probability is at least that. `groups` joins one-hot
    columns into one feature. `derived`, such as
    `{"ltv": "loan / value"}`, and `constraints`, such as `["age >= years_employed + 16"]`, bind
    every query. `solver` and `time_limit`, in seconds, are the defaults of every query.
    A query that takes `certificate` also writes its proof to that path.
    `device="cuda"` runs the batched bounds of a network on a GPU.
    """

    def __init__(
        self,
        model: Any,
        data: Any = None,
        *,
        domains: Mapping[Any, Any] | str | None = None,
        threshold: float | None = None,
        groups: Any = "auto",
        derived: Mapping[Any, str] | None = None,
        constraints: Iterable[str] = (),
        device: str = "cpu",
        solver: SolverChoice = "auto",
        time_limit: float = 60.0,
    ) -> None:
        self.session = Session(
            model,
            data,
            domains=domains,
            threshold=threshold,
            groups=groups,
            derived=derived,
            constraints=constraints,
            device=device,
            solver=solver,
            time_limit=time_limit,
        )
        self.classifier, self.space = self.session.classifier, self.session.space

    def __copy__(self) -> Explainer:
        """Return an Explainer that shares the imported model, but no solver state."""
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self), session=copy(self.session))
        duplicate.session.reset_oracles()
        return duplicate

    def predict(self, x: Any) -> Any:
        """Return the model's class for a row, or a regressor's prediction."""
        return self.session.predict(x)

    def minimum_change(
        self,
        x: Any,
        *,
        target: Any = None,
        frozen: Iterable[Name] = (),
        increase_only: Iterable[Name] = (),
        decrease_only: Iterable[Name] = (),
        costs: Mapping[Any, float] | None = None,
        mutable: Iterable[Name] | None = None,
        steps: Mapping[Any, float] | None = None,
        max_change: Mapping[Any, float | str] | None = None,
        objective: str = "size",
        margin: float | None = None,
        plausible: Any = False,
        certificate: str | os.PathLike[str] | None = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Change:
        """Return a counterfactual: the fewest features to change to get another class or `target`.

        Among those, the row moves least. With `costs`, 1 for each feature left out, the changed
        features' total cost is minimal; `objective="distance"` or `"percentile"` minimises that
        instead. Only features in `mutable` and not in `frozen` change, to multiples of `steps` and
        by at most `max_change`, a number or a percentage such as `"20%"`. The probability must pass
        the boundary by `margin`. With `plausible`, an `IsolationForest` must accept the new row.
        """
        options = ChangeOptions(
            target, frozen, increase_only, decrease_only, costs, mutable, steps, max_change,
            objective, margin, plausible,
        )  # fmt: skip
        if certificate is not None:
            arguments = vars(options)
            return self._certify(certificate, self.minimum_change, x, arguments, solver, time_limit)
        return minimum_change.find_minimum_change(
            *self.session.start_change_query(x, options, solver, time_limit)
        )

    def has_change(
        self,
        x: Any,
        k: int,
        *,
        target: Any = None,
        frozen: Iterable[Name] = (),
        increase_only: Iterable[Name] = (),
        decrease_only: Iterable[Name] = (),
        mutable: Iterable[Name] | None = None,
        steps: Mapping[Any, float] | None = None,
        max_change: Mapping[Any, float | str] | None = None,
        objective: str = "size",
        margin: float | None = None,
        plausible: Any = False,
        certificate: str | os.PathLike[str] | None = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Check:
        """Can changing at most `k` features give another class? If so, `witness` is such a row."""
        options = ChangeOptions(
            target, frozen, increase_only, decrease_only, None, mutable, steps, max_change,
            objective, margin, plausible,
        )  # fmt: skip
        if certificate is not None:
            arguments = {**vars(options), "k": k}
            return self._certify(certificate, self.has_change, x, arguments, solver, time_limit)
        return minimum_change.has_change(
            *self.session.start_change_query(x, options, solver, time_limit), k
        )

    def changes(
        self,
        x: Any,
        *,
        target: Any = None,
        frozen: Iterable[Name] = (),
        increase_only: Iterable[Name] = (),
        decrease_only: Iterable[Name] = (),
        costs: Mapping[Any, float] | None = None,
        mutable: Iterable[Name] | None = None,
        steps: Mapping[Any, float] | None = None,
        max_change: Mapping[Any, float | str] | None = None,
        objective: str = "size",
        margin: float | None = None,
        plausible: Any = False,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Iterator[Change]:
        """Yield every minimal change, cheapest first. None changes all features of an earlier one.

        Each has `time_limit` to itself; if that runs out, `TimeLimitError` is raised.
        """
        options = ChangeOptions(
            target, frozen, increase_only, decrease_only, costs, mutable, steps, max_change,
            objective, margin, plausible,
        )  # fmt: skip
        return enumeration.enumerate_changes(
            *self.session.start_change_query(x, options, solver, time_limit, lazy=True)
        )

    def rank_features(
        self,
        x: Any,
        *,
        k: int = 4,
        target: Any = None,
        frozen: Iterable[Name] = (),
        increase_only: Iterable[Name] = (),
        decrease_only: Iterable[Name] = (),
        mutable: Iterable[Name] | None = None,
        steps: Mapping[Any, float] | None = None,
        max_change: Mapping[Any, float | str] | None = None,
        objective: str = "size",
        margin: float | None = None,
        plausible: Any = False,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Ranking:
        """Return reason codes: the `k` features whose single moves most often get another class.

        A score is the exact share of the feature's allowed moves that succeed, by length if it is
        real and has no step. The options are those of `minimum_change`.
        """
        options = ChangeOptions(
            target, frozen, increase_only, decrease_only, None, mutable, steps, max_change,
            objective, margin, plausible,
        )  # fmt: skip
        return rank_features(*self.session.start_change_query(x, options, solver, time_limit), k)

    def check_reason(
        self,
        x: Any,
        features: Iterable[Name],
        *,
        radius: RadiusArgument | None = None,
        target: Any = None,
        certificate: str | os.PathLike[str] | None = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Check:
        """Do these features of the row force its class? If not, `counterexample` shows it.

        With `radius`, in this and every query on reasons, the others move at most that far.
        """
        if certificate is not None:
            arguments = {"features": features, "radius": radius, "target": target}
            return self._certify(certificate, self.check_reason, x, arguments, solver, time_limit)
        context, instance = self.session.start_query(x, solver, time_limit, radius, target)
        return queries.check_reason(context, instance, self.space.get_mask(features))

    def minimum_reason(
        self,
        x: Any,
        *,
        radius: RadiusArgument | None = None,
        target: Any = None,
        certificate: str | os.PathLike[str] | None = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Reason:
        """Find the fewest features of the row that force its class."""
        if certificate is not None:
            arguments = {"radius": radius, "target": target}
            return self._certify(certificate, self.minimum_reason, x, arguments, solver, time_limit)
        return queries.find_minimum_reason(
            *self.session.start_query(x, solver, time_limit, radius, target)
        )

    def has_reason(
        self,
        x: Any,
        k: int,
        *,
        radius: RadiusArgument | None = None,
        target: Any = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Check:
        """Do at most `k` features force the row's class? If so, `witness` names them."""
        return queries.has_reason(
            *self.session.start_query(x, solver, time_limit, radius, target), k
        )

    def minimal_reason(
        self,
        x: Any,
        *,
        radius: RadiusArgument | None = None,
        target: Any = None,
        certificate: str | os.PathLike[str] | None = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Reason:
        """Find features that force the row's class, none of which can be dropped."""
        if certificate is not None:
            arguments = {"radius": radius, "target": target}
            return self._certify(certificate, self.minimal_reason, x, arguments, solver, time_limit)
        return queries.find_minimal_reason(
            *self.session.start_query(x, solver, time_limit, radius, target)
        )

    def reasons(
        self,
        x: Any,
        *,
        radius: RadiusArgument | None = None,
        target: Any = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Iterator[Reason]:
        """Yield every minimal reason.

        Each has `time_limit` to itself; if that runs out, `TimeLimitError` is raised.
        """
        return enumeration.enumerate_reasons(
            *self.session.start_query(x, solver, time_limit, radius, target, lazy=True)
        )

    def count(
        self,
        partial: Any = None,
        *,
        target: Any = None,
        epsilon: float | None = None,
        delta: float | None = None,
        seed: int = 0,
        probabilities: Any = None,
        background: Any = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Count:
        """Count the completions of a partial row that get class 1, or `target`.

        `partial` maps features to values, or is a sequence with `None` for the free ones.
        `epsilon=0` asks for the exact count. Without an epsilon it is exact if that is cheap, and
        else within 10% with probability `1 - delta`, by default 0.95. `probabilities` replaces the
        uniform distribution: `{"smoker": 0.2, "housing": {"own": 0.7, "rent": 0.3}}`, or a SciPy
        distribution for a number. With `background`, the free features come from its rows.
        """
        from ..reductions.counting.query import count_completions

        deadline = self.session.create_deadline(time_limit)
        classifier, target, region, constraints, rows = self.session.read_completions(
            partial, target, background
        )
        return count_completions(
            classifier,
            deadline,
            region,
            target=target,
            epsilon=epsilon,
            delta=delta,
            seed=seed,
            probabilities=probabilities,
            background=rows,
            constraints=constraints,
            solver=self.session.get_solver(solver),
        )

    def export_count(
        self, path: str | os.PathLike[str], partial: Any = None, *, target: Any = None
    ) -> str:
        """Write a count as projected DIMACS, and return "exact" or how the formula differs."""
        from ..reductions.counting.query import export_count

        classifier, target, region, constraints, _ = self.session.read_completions(partial, target)
        return export_count(classifier, region, path, target, constraints)

    def probable_reason(
        self,
        x: Any,
        threshold: float = 0.95,
        *,
        target: Any = None,
        delta: float | None = None,
        seed: int = 0,
        probabilities: Any = None,
        background: Any = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> ProbableReason:
        """Return a small set of features of `x` that keep its class with at least this probability.

        The other features vary as in `count`, whose solvers and options it takes.
        """
        from ..reductions.counting.probable_reason import find_probable_reason

        context, instance, rows = self.session.start_probable_query(
            x, target, background, time_limit
        )
        return find_probable_reason(
            context,
            instance,
            threshold,
            delta=delta,
            seed=seed,
            probabilities=probabilities,
            background=rows,
            solver=self.session.get_solver(solver),
        )

    def check_robust(
        self,
        x: Any,
        radius: RadiusArgument,
        *,
        target: Any = None,
        certificate: str | os.PathLike[str] | None = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Check:
        """Is the class the same for every row of the domains within this L∞ distance?

        Distance is in the features' own units. Categories and missing values stay as they are,
        and so do the features that a mapping of radii leaves out.
        """
        if radius is None:
            raise InputError("radius must be a number, at least 0, not None")
        if certificate is not None:
            arguments = {"radius": radius, "target": target}
            return self._certify(certificate, self.check_robust, x, arguments, solver, time_limit)
        return robustness.check_robust(
            *self.session.start_query(x, solver, time_limit, radius, target)
        )

    def safe_radius(
        self,
        x: Any,
        *,
        target: Any = None,
        tolerance: float | None = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> robustness.Radius:
        """Bound the largest radius for which `check_robust` holds, by default to within 0.1%."""
        return robustness.find_safe_radius(
            *self.session.start_query(x, solver, time_limit, math.inf, target), tolerance
        )

    def output_range(
        self,
        x: Any = None,
        radius: RadiusArgument | None = None,
        *,
        tolerance: float | None = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> ranges.Range:
        """Bound the scores behind the class, over the domains or within `radius` of the row `x`."""
        if (x is None) != (radius is None):
            raise InputError("pass both a row and a radius, or neither for the whole domain")
        if x is None:
            self.space.check_domains_known("output_range")
            context, constraints = (
                self.session.create_context(solver, time_limit),
                self.session.compiler.feasible_set,
            )
            return ranges.compute_output_range(
                context,
                self.classifier,
                self.space.domain,
                constraints,
                self.space.to_row,
                tolerance,
            )
        context, instance = self.session.read_instance(
            x, solver, time_limit, radius, needs_class=False
        )
        assert instance.ball is not None
        result = ranges.compute_output_range(
            context,
            instance.classifier,
            instance.ball.region,
            instance.constraints,
            instance.restore,
            tolerance,
        )
        return replace(result, radius=instance.radius, scope=instance.get_scope()["scope"])

    def check_monotone(
        self,
        feature: Name,
        increasing: bool = True,
        *,
        on: str = "class",
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Check:
        """Can raising this feature alone never lower the class or, if not `increasing`, raise it?

        With `on="score"`, the question is about the probability, or a regressor's prediction.
        A `counterexample` is a pair of rows, of which the first has the smaller value.
        """
        if on not in ("class", "score"):
            raise InputError(f"on must be 'class' or 'score', not {on!r}")
        query = self.session.start_pairwise_query("check_monotone", solver, time_limit)
        index = self.space.get_index(feature)
        if on == "score" or self.classifier.is_regressor:
            return check_score_monotone(query, index, increasing=bool(increasing))
        return query.check_monotone(index, increasing=bool(increasing))

    def check_independent(
        self,
        features: Iterable[Name] | Name,
        *,
        target: Any = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Check:
        """Can these features alone never change the class?

        A `counterexample` is a pair of rows that differ in one of them, and in their class.
        A regressor's class is whether its prediction lies in the interval `target`.
        """
        query = self.session.start_pairwise_query("check_independent", solver, time_limit)
        if target is not None:
            query = replace(query, classifier=query.classifier.with_target(target))
        return query.check_independent(self.space.get_mask(features))

    def check_equivalent(
        self,
        other: Any,
        *,
        target: Any = None,
        tolerance: float | None = None,
        solver: SolverChoice | None = None,
        time_limit: float | None = None,
    ) -> Check:
        """Does another model, or its Explainer, give every row of these domains the same class?

        With `tolerance`, the question is whether their scores never differ by more than that.
        A regressor's class is whether its prediction lies in the interval `target`.
        """
        other = other.session if isinstance(other, Explainer) else other
        query = self.session.start_equivalence_query(other, solver, time_limit)
        return (query if target is None else query.with_target(target)).check(tolerance)

    def explain_all(
        self,
        data: Any,
        query: str | Callable[..., Any] = "minimum_change",
        n_jobs: int | None = None,
        *,
        scheduler: Any = None,
        output: str | os.PathLike[str] | None = None,
        report: str | os.PathLike[str] | None = None,
        progress: bool = True,
        keep_columns: Iterable[Any] | str = (),
        only_class: Any = None,
        alternatives: int | None = None,
        reason_codes: int | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Ask one query of every row, and return a DataFrame of the results under the same index.

        `query` is `change`, `reason`, `check`, `rank`, `sparse` or a method; it gets the `options`.
        `scheduler` is a Dask address or client. With an `output` or `report` file, finished rows
        survive an interruption. A row that cannot be answered gets the status `error`.
        `keep_columns` are copied to every output, rows not of `only_class` are left out, and
        `alternatives` and `reason_codes` are the numbers of changes and of codes for each row.
        """
        from .batch.frames import explain_rows

        return explain_rows(
            self, data, query, options, n_jobs=n_jobs, scheduler=scheduler, output=output,
            report=report, progress=progress, keep_columns=keep_columns, only_class=only_class,
            alternatives=alternatives, reason_codes=reason_codes,
        )  # fmt: skip

    def _certify[R: Result](
        self, path: str | os.PathLike[str], method: Callable[..., R], *arguments: Any
    ) -> R:
        from .certificates.writing import certify_row_query

        return certify_row_query(self.session, path, method, *arguments)
