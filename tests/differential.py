"""Differential testing: each case runs one query on one solver and checks it independently.

    python tests/differential.py --cases 100000

Small models are compared with the class of every row, computed by brute force or by the model's own
`predict` or runtime. Networks with many features, or real ones, are compared between solvers.
"""

import argparse
import random
import sys
import warnings
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import count
from math import prod

import numpy as np
from helpers import brute_force as brute
from helpers import reference_models
from helpers.estimator_models import build_estimator_model
from helpers.query_checks import QueryCases, find_changed_features, require_decided
from helpers.reference_models import (
    REAL_VALUES,
    TIME_LIMIT,
    ReferenceModel,
    make_exact_predictor,
    make_native_spec,
)
from helpers.transformer_models import build_transformer_model

import sufficit as sf

FAST_SOLVERS = ("auto", "direct", "search")
SLOW_SOLVERS = ("highs", "sat", "highs", "sat", "pyomo:highs", "sat:glucose4", "pyomo:scip")
HASHING_SOLVER = "approxmc" if find_spec("pyapproxmc") else "sample"
COUNTERS = (HASHING_SOLVER, "sample", "direct:dp", "direct:mitm", "direct:fptas")
CLOCK_READ_COUNTS = (0, 2, 3, 4, 6, 9, 13, 20, 30, 50)
CERTIFIED_MODELS = (
    reference_models.build_boolean_model,
    reference_models.build_enumerated_model,
    reference_models.build_onnx_model,
    reference_models.build_pipeline,
    reference_models.build_real_forest,
)


@dataclass
class RunReport:
    cases: Counter = field(default_factory=Counter)
    failures: list = field(default_factory=list)
    timeouts: list = field(default_factory=list)

    def run_case(self, case, solver, location):
        name = getattr(case, "func", case).__name__
        try:
            with warnings.catch_warnings(action="error", category=RuntimeWarning):
                case()
        except Exception as error:  # noqa: BLE001 - it is reported
            if isinstance(error, sf.UnsupportedError) and solver.startswith("direct"):
                return  # it supports only the polynomial cases
            is_timeout = isinstance(error, sf.TimeLimitError)
            line = f"{'timeout' if is_timeout else 'WRONG'}: {location}, {solver}, {name}"
            (self.timeouts if is_timeout else self.failures).append(f"{line}: {error!r:.300}")
            print(f"{line}: {error!r:.300}", flush=True)
        self.cases[solver] += 1


def check_small_model(build_model, seed, report):
    reference = build_model(seed)
    slow_solver = SLOW_SOLVERS[seed % len(SLOW_SOLVERS)]
    for row_index in range(min(3, prod(map(len, reference.values)))):
        queries = QueryCases(reference, f"{seed} {row_index}")
        location = f"{build_model.__name__} {seed} row {row_index}"
        for solver in (*FAST_SOLVERS, *([] if row_index else [slow_solver])):
            if not row_index:  # first, so that later queries start from the interrupted state
                read_count = random.Random(f"{seed} {solver}").choice(CLOCK_READ_COUNTS)
                case = partial(queries.check_expired_deadline, solver, read_count)
                report.run_case(case, solver, location)
            for case in queries.list_cases(solver):
                report.run_case(partial(case, solver), solver, location)
        if not row_index and build_model in CERTIFIED_MODELS:
            report.run_case(partial(queries.check_certificates, "auto"), "auto", location)
        if reference.finite and not row_index:
            solver = COUNTERS[seed % len(COUNTERS)]
            report.run_case(partial(queries.check_count, solver, 0.5), solver, location)


def check_real_network(seed, report):
    """Real features cannot be enumerated, so a grid and the other solvers check each claim."""
    rng, spec = random.Random(seed), make_native_spec(seed, brute.KINDS[min(1 + seed % 4, 2)], 4)
    values = [rng.choice([[0.0, 0.5, 1.0], [-1.0, 0.0, 2.0], *REAL_VALUES]) for _ in range(spec.n)]
    domains = {i: (v[0], v[-1]) for i, v in enumerate(values)}
    explainer = sf.Explainer(spec.build(sf), domains=domains, time_limit=1)
    reference = ReferenceModel(explainer, values, make_exact_predictor(spec), finite=False)
    x = rng.choice(reference.rows)
    label = reference.predict_row(x)
    known = {
        frozenset(find_changed_features(row, x))
        for row in np.array(reference.rows)[reference.classes != label]
    }
    answers = {}

    def run_queries(solver):
        change = explainer.minimum_change(x, solver=solver)
        answers[solver] = change, explainer.minimum_reason(x, solver=solver)
        if change.instance is not None:
            assert reference.predict_row(change.instance) != label, change
            known.add(frozenset(find_changed_features(change.instance, x)))

    def compare_results(solver):
        change, reason = answers[solver]
        assert not known or change.status != "impossible", change
        assert not known or change.lower_bound <= min(map(len, known)), change
        assert all(features & {*reason.features} for features in known), reason
        assert all(reason.lower_bound <= other.size for _, other in answers.values()), reason

    for solver in ("auto", "search", "highs"):
        report.run_case(partial(run_queries, solver), solver, f"real {seed}")
    for solver in answers:
        report.run_case(partial(compare_results, solver), solver, f"real {seed}")


def check_wide_network(seed, report):
    """Above 32 features the search uses ReLU splitting. Odd seeds have integer weights and ties."""
    rng = np.random.default_rng(seed)
    widths = [rng.integers(35, 81), *rng.integers(3, 7, rng.integers(1, 3)), rng.choice([1, 1, 3])]
    draw = partial(rng.integers, -2, 3) if seed % 2 else partial(rng.normal, 0, 1)
    weights = [draw(shape) for shape in zip(widths, widths[1:], strict=False)]  # noqa: RUF007
    model = sf.MLP(weights, [draw(width) for width in widths[1:]])
    explainer, x = (
        sf.Explainer(model, time_limit=6 * TIME_LIMIT),
        rng.integers(0, 2, widths[0]).tolist(),
    )

    def check_change(solver, **restrictions):
        actual, baseline = (
            explainer.minimum_change(x, solver=name, **restrictions) for name in (solver, "highs")
        )
        require_decided(actual)
        require_decided(baseline)
        assert (actual.status, actual.cost) == (baseline.status, baseline.cost), (actual, baseline)
        if actual.size and not restrictions:
            assert explainer.has_change(x, actual.size, solver="search"), actual
            assert not explainer.has_change(x, actual.size - 1, solver="search"), actual

    def check_minimal_reason():
        result = explainer.minimal_reason(x)
        assert result.status == "minimal" and explainer.check_reason(
            x, result.features, solver="highs"
        )
        for dropped in result.features:
            counterexample = explainer.check_reason(
                x, set(result.features) - {dropped}
            ).counterexample
            assert counterexample and model.predict(counterexample) != model.predict(x), (
                result,
                dropped,
            )

    def check_subset(fraction):
        fixed_features = np.flatnonzero(rng.random(len(x)) < fraction).tolist()
        actual, baseline = (
            explainer.check_reason(x, fixed_features, solver=name) for name in ("auto", "highs")
        )
        assert bool(actual) == bool(baseline), (actual, baseline)

    restrictions = {"costs": rng.integers(1, 5, len(x)).tolist(), "frozen": range(0, len(x), 7)}
    changes = partial(check_change, "auto"), partial(check_change, "search", **restrictions)
    for case in (
        *changes,
        check_minimal_reason,
        *(partial(check_subset, fraction) for fraction in (0.3, 0.7, 0.9)),
    ):
        report.run_case(case, "against highs", f"wide {seed}")


CHECKS = {
    "boolean": (1, partial(check_small_model, reference_models.build_boolean_model)),
    "enumerated": (2, partial(check_small_model, reference_models.build_enumerated_model)),
    "real": (2, check_real_network),
    "onnx": (4, partial(check_small_model, reference_models.build_onnx_model)),
    "rounding": (8, partial(check_small_model, reference_models.build_rounding_model)),
    "estimator": (8, partial(check_small_model, reference_models.build_pipeline)),
    "real forest": (12, partial(check_small_model, reference_models.build_real_forest)),
    "transformer": (8, partial(check_small_model, build_transformer_model)),
    "meta-estimator": (8, partial(check_small_model, build_estimator_model)),
    "wide": (12, check_wide_network),
}
"""Each model family, with the period in seeds at which it runs."""
if find_spec("torch"):
    CHECKS["torch"] = (8, partial(check_small_model, reference_models.build_torch_model))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=100_000, help="the minimum number of cases")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    options, report = parser.parse_args(), RunReport()
    for seed in count(options.seed):
        for period, check in CHECKS.values():
            if seed % period == 0:
                check(seed // period, report)
        done = report.cases.total() >= options.cases
        if done or seed % 50 == 0:
            print(
                f"seed {seed}: {report.cases.total()} cases, {len(report.failures)} failures",
                flush=True,
            )
        if done:
            print(dict(report.cases), f"{len(report.timeouts)} timed out")
            return int(bool(report.failures))


if __name__ == "__main__":
    sys.exit(main())
