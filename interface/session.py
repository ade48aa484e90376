"""The state behind an Explainer: the imported model, its constraints and its cached oracles."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, RowError, UnsupportedError
from ..importers.comparison import import_second_model, merge_spaces
from ..importers.constraint_compiler import ConstraintCompiler
from ..importers.dispatch import import_model
from ..importers.tabular.points import read_points
from ..importers.tabular.rows import Row, read_partial, read_row
from ..models.classifier import Classifier, Core, ModelSource
from ..models.constraints.feasible_set import FeasibleSet
from ..models.decision import SumInterval
from ..models.features import FeatureSpace, Region
from ..models.forest import Forest
from ..models.product.pair import ProductModel
from ..reductions.context import ExplainedInstance, SolveContext, predict_value
from ..reductions.counterfactuals.minimum_change import Plausibility
from ..reductions.counterfactuals.objectives import DataStatistics
from ..reductions.counterfactuals.options import ChangeOptions
from ..reductions.counterfactuals.query import CounterfactualQuery
from ..reductions.verification.dependence import PairwiseQuery
from ..reductions.verification.equivalence import EquivalenceQuery
from ..reductions.verification.pairs import ModelPair, SubquerySolver
from ..runtime.arrays import Floats
from ..runtime.clock import Deadline, clock, validate_time_limit
from ..runtime.tensors import Backend
from ..solvers.oracle import Oracle
from ..solvers.oracles.score_splitting import ScoreSplittingOracle
from ..solvers.oracles.selection import OracleCache, SolverChoice

_MAX_CACHED_CORES, _MAX_CACHED_OBJECTS = 3, 16
_NO_FEATURES = np.zeros(0, np.int64)


class Completions(NamedTuple):
    classifier: Classifier
    target: Any
    region: Region
    constraints: FeasibleSet | None
    background: Floats | None


class Session:
    """Reads rows, lowers the model for their feature spaces, and starts queries on them."""

    def __init__(
        self,
        model: Any,
        data: Any = None,
        *,
        domains: Mapping[Any, Any] | str | None = None,
        threshold: float | None = None,
        groups: Any = "auto",
        derived: Mapping[Any, str] | None = None,
        constraints: Any = (),
        device: str = "cpu",
        solver: SolverChoice = "auto",
        time_limit: float = 60.0,
    ) -> None:
        Backend.from_device(device)
        self.device = device
        self.solver, self.time_limit = solver, validate_time_limit(time_limit)
        self.model, self.data, self.threshold = model, data, threshold
        self.source = import_model(model, data, domains, groups)
        self.compiler = ConstraintCompiler(self.source.space, constraints, derived)
        self.classifier = self._lower_source(self.compiler.space)
        self._cache: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self.reset_oracles()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": {}}  # its keys are object ids

    def reset_oracles(self) -> None:
        self._oracles = OracleCache(self.classifier.core, self.device)
        self._other_oracles: tuple[OracleCache, ...] = ()

    def clear_solver_history(self) -> None:
        """Drop what solvers have learned, and keep the compiled model state."""
        for oracles in self._oracles, *self._other_oracles:
            oracles.reset()

    @property
    def space(self) -> FeatureSpace:
        return self.classifier.space

    def lower(self, space: FeatureSpace) -> tuple[Classifier, OracleCache]:
        """Return the model over `space`, with its oracles. A widened space serves one query."""
        if space is self.space:
            return self.classifier, self._oracles
        classifier = self._lower_source(space)
        return classifier, self._get_oracles(classifier.core)

    def get_compiler(self, space: FeatureSpace) -> ConstraintCompiler:
        """Return the constraints over `space`, which they widen for the derived columns."""
        if not (self.compiler.constraints or self.compiler.derived) or space is self.space:
            return self.compiler.for_space(space)
        compiler = self._memoize("compiler", [space], partial(self.compiler.for_space, space))
        return self._memoize("compiler", [compiler.space], lambda: compiler)

    def read_row(
        self, x: Any, *, is_continuous: bool = False, space: FeatureSpace | None = None
    ) -> tuple[Row, Classifier, OracleCache]:
        """Return a row with the model over its space, or raise `RowError`."""
        try:
            space = self.space if space is None else space
            row = read_row(space.continuous if is_continuous else space, x)
            space = self.get_compiler(row.space).space
            return row if space is row.space else replace(row, space=space), *self.lower(space)
        except UnsupportedError:
            raise
        except InputError as error:
            raise RowError(*error.args) from error

    def read_completions(
        self, partial_row: Any, target: Any, background: Any = None
    ) -> Completions:
        """Return the model, the region and the rows over which `count` runs."""
        if background is None:
            self.space.check_domains_known("count")
        space, points = self._read_background(self.space, background)
        wider, point, fixed_mask = read_partial(space, partial_row)
        if wider is not space:  # a new label can renumber the others
            points = self._read_background(wider, background)[1]
        compiler = self.get_compiler(wider)
        constraints, classifier = compiler.feasible_set, self.lower(compiler.space)[0]
        if constraints is not None:
            free_sources = ~fixed_mask
            free_sources[constraints.derived_features] = False
            if names := wider.get_names(fixed_mask & constraints.get_dependent_mask(free_sources)):
                raise InputError(f"{names[0]!r} is derived, so fix the columns that define it")
            fixed_mask[constraints.derived_features] = False
        if is_interval(target):
            classifier, target = classifier.with_target(target), True
        region = classifier.space.domain.fix_features(fixed_mask, point)
        return Completions(classifier, target, region, constraints, points)

    def start_probable_query(
        self, x: Any, target: Any, background: Any, time_limit: float | None
    ) -> tuple[SolveContext, ExplainedInstance, Floats | None]:
        """Like `start_query`, over a space that contains `background`, which it returns encoded."""
        if background is None:
            return *self.start_query(x, "auto", time_limit, None, target), None
        space, points = self._read_background(self.space, background)
        context, instance = self.start_query(x, "auto", time_limit, None, target, space=space)
        if instance.classifier.space.labels is not space.labels:
            points = self._read_background(instance.classifier.space, background)[1]
        return context, instance, points

    @staticmethod
    def _read_background(space: FeatureSpace, table: Any) -> tuple[FeatureSpace, Floats | None]:
        try:
            return (space, None) if table is None else read_points(space, table)
        except InputError as error:
            raise type(error)(f"background: {error}") from error

    def predict(self, x: Any) -> Any:
        row, classifier, _ = self.read_row(x)
        if classifier.is_regressor:
            return predict_value(classifier, row.point)
        return classifier.classes[classifier.reference_predict(row.point[None])[0]]

    def create_deadline(self, time_limit: float | None) -> Deadline:
        return Deadline(self.time_limit if time_limit is None else validate_time_limit(time_limit))

    def get_solver(self, solver: SolverChoice | None) -> SolverChoice:
        return self.solver if solver is None else solver

    def create_context(self, solver: SolverChoice | None, time_limit: float | None) -> SolveContext:
        deadline = self.create_deadline(time_limit)
        return SolveContext(
            self._oracles.get(self.get_solver(solver)), deadline, self._oracles.core
        )

    def start_query(
        self,
        x: Any,
        solver: SolverChoice | None,
        time_limit: float | None,
        radius: Any = None,
        target: Any = None,
        *,
        lazy: bool = False,
        space: FeatureSpace | None = None,
    ) -> tuple[SolveContext, ExplainedInstance]:
        """Start a query on what keeps a row's class, or its prediction in the interval `target`."""
        context, instance = self.read_instance(
            x, solver, time_limit, radius, target, lazy=lazy, space=space
        )
        if target is not None and not instance.predicted_class:
            raise RowError(f"the row's prediction, {instance.label}, is outside target={target!r}")
        return context, instance

    def read_instance(
        self,
        x: Any,
        solver: SolverChoice | None,
        time_limit: float | None,
        radius: Any = None,
        interval: Any = None,
        *,
        lazy: bool = False,
        needs_class: bool = True,
        space: FeatureSpace | None = None,
    ) -> tuple[SolveContext, ExplainedInstance]:
        """A `lazy` query gets oracles of its own, since any thread may take its results."""
        deadline = self.create_deadline(time_limit)
        if radius is not None:
            self.space.check_domains_known("a query with a radius")
        row, classifier, oracles = self.read_row(x, is_continuous=radius is not None, space=space)
        classifier = classifier if interval is None else classifier.with_target(interval)
        compiler = self.get_compiler(row.space)
        point = compiler.validate_row(row.point)
        class_index = classifier.classify_point(point) if needs_class else 0
        if (
            needs_class
            and point is not row.point
            and class_index != classifier.classify_point(row.point)
        ):
            raise RowError(
                "the row's class changes when its derived columns are recomputed unrounded"
            )
        oracle = self._get_oracle(
            OracleCache(classifier.core, self.device) if lazy else oracles, solver, classifier
        )
        instance = ExplainedInstance(
            classifier, point, class_index, row.restore, None, compiler.feasible_set
        )
        context = SolveContext(oracle, deadline, classifier.core)
        return context, instance if radius is None else instance.with_radius(radius)

    def start_change_query(
        self,
        x: Any,
        options: ChangeOptions,
        solver: SolverChoice | None,
        time_limit: float | None,
        *,
        lazy: bool = False,
    ) -> tuple[SolveContext, ExplainedInstance, CounterfactualQuery, Plausibility | None]:
        interval = options.target if is_interval(options.target) else None
        if interval is not None:
            options = replace(options, target=True)
        context, instance = self.read_instance(x, solver, time_limit, None, interval, lazy=lazy)
        space = instance.classifier.space
        if (constraints := self.get_compiler(space).bind_changes(instance.point)) is not None:
            instance = replace(instance, constraints=constraints)
        query = CounterfactualQuery.from_options(
            instance, options, partial(self._get_statistics, space)
        )
        if (
            options.plausible is None
            or options.plausible is False
            or options.plausible is np.False_
        ):
            return context, instance, query, None
        with clock.paused():  # like importing the model, this happens once
            detector = self._get_detector(options.plausible, space)
        cores = instance.classifier.core, detector.core

        def get_product() -> Core:
            with clock.paused():
                return self._memoize(
                    "product", cores, lambda: ProductModel.from_factors(*cores, _NO_FEATURES).core
                )

        def open_oracle(core: Core) -> Oracle:
            oracles = OracleCache(core, self.device) if lazy else self._get_oracles(core)
            return self._get_oracle(
                oracles, solver, detector if core is detector.core else query.classifier
            )

        return context, instance, query, Plausibility(detector, open_oracle, get_product)

    def start_pairwise_query(
        self, name: str, solver: SolverChoice | None, time_limit: float | None
    ) -> PairwiseQuery:
        self.space.check_domains_known(name)
        subquery_solver = SubquerySolver(
            self.create_context(solver, time_limit), self.get_solver(solver)
        )
        return PairwiseQuery(subquery_solver, self.classifier, self.compiler.feasible_set)

    def start_equivalence_query(
        self, other: Any, solver: SolverChoice | None, time_limit: float | None
    ) -> EquivalenceQuery:
        """`other` is a model or a session."""
        self.space.check_domains_known("check_equivalent")
        if isinstance(other, Session):
            model, source, threshold = other.model, other.source, other.threshold
        else:
            model, source, threshold = other, import_second_model(other, self.space), None
        space = merge_spaces(self.space, source.space)
        if space.ignored - source.space.ignored:
            space = replace(space, ignored=space.ignored & source.space.ignored)
        compiler = self.get_compiler(space)
        first, second = (
            self.lower(compiler.space)[0],
            _lower_model(source, compiler.space, threshold),
        )
        subquery_solver = SubquerySolver(
            self.create_context(solver, time_limit), self.get_solver(solver)
        )
        pair = ModelPair(
            first, second, _NO_FEATURES, compiler.feasible_set, subquery_solver.deadline
        )
        has_same_runtime = partial(_has_same_runtime, (self.model, model), pair)
        return EquivalenceQuery(subquery_solver, pair, has_same_runtime)

    def _lower_source(self, space: FeatureSpace) -> Classifier:
        return _lower_model(self.source, space, self.threshold)

    def _get_oracle(
        self, oracles: OracleCache, solver: SolverChoice | None, classifier: Classifier
    ) -> Oracle:
        oracle = oracles.get(self.get_solver(solver))
        is_nonlinear = isinstance(classifier.rule, SumInterval)
        return ScoreSplittingOracle(oracles.core, oracle) if is_nonlinear else oracle

    def _get_oracles(self, core: Core) -> OracleCache:
        for oracles in (self._oracles, *self._other_oracles):
            if oracles.core is core:
                return oracles
        self._other_oracles = (
            OracleCache(core, self.device),
            *self._other_oracles[: _MAX_CACHED_CORES - 1],
        )
        return self._other_oracles[0]

    def _get_data(self, option: str) -> Any:
        if self.data is None:
            raise InputError(f"{option} needs the data; pass data= to Explainer")
        return self.data

    def _get_statistics(self, space: FeatureSpace, objective: str) -> DataStatistics:
        data = self._get_data(f"objective={objective!r}")
        return self._memoize("statistics", [space.labels], partial(DataStatistics, space, data))

    def _get_detector(self, detector: Any, space: FeatureSpace) -> Classifier:
        from ..importers.outliers import fit_detector, import_detector, lower_detector

        if detector is True or detector is np.True_:
            data = self._get_data("plausible=True")
            detector = self._memoize("detector", [], partial(fit_detector, self.space, data))
        source = self._memoize("source", [detector], partial(import_detector, detector, self.space))
        return lower_detector(source, space)

    def _memoize[T](self, name: str, objects: Any, compute: Callable[[], T]) -> T:
        """Cache a value by the identity of `objects`, and evict the least recently used."""
        key = (name, *map(id, objects))
        # The entry refers to the objects, so that their ids are not reused.
        self._cache[key] = entry = self._cache.pop(key, None) or (objects, compute())
        for stale_key in list(self._cache)[:-_MAX_CACHED_OBJECTS]:
            self._cache.pop(stale_key, None)
        value: T = entry[1]
        return value


def is_interval(target: Any) -> bool:
    return isinstance(target, tuple | list) or (isinstance(target, np.ndarray) and target.ndim == 1)


def _lower_model(source: ModelSource, space: FeatureSpace, threshold: float | None) -> Classifier:
    classifier = source.lower(space)
    return classifier if threshold is None else classifier.with_threshold(threshold)


def _has_same_runtime(models: tuple[Any, Any], pair: ModelPair) -> bool:
    """Whether two models with identical cores also round identically."""
    import joblib

    first, second = models
    if pair.first.threshold != pair.second.threshold:
        return False
    if first is second:
        return True
    if isinstance(pair.product.core, Forest) and hasattr(first, "predict"):  # a sum in tree order
        kinds = [type(m.steps[-1][1] if hasattr(m, "steps") else m) for m in models]
        return (
            kinds[0] is kinds[1] and pair.first.rounding_tolerance == pair.second.rounding_tolerance
        )
    return bool(joblib.hash(first) == joblib.hash(second))
