"""Runs OCEAN, DiCE or PyXAI on some rows: `python table_script.py TOOL JOB.pickle RESULTS.jsonl`.

It is a script that imports nothing of sufficit, so each peer can have a Python of its own.
Times leave out what is done once per model.
"""

import json
import pickle
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

type Explain = Callable[[int], dict[str, Any]]


def prepare_ocean(pipeline: Any, inputs: Any, labels: Any, rows: Any, time_limit: float) -> Explain:
    """Its constraint solver, as its MILP outgrows Gurobi's free licence. It minimises L1.

    It gets one worker, as our search does, which on few cores is also its fastest setting.
    """
    from ocean import ConstraintProgrammingExplainer
    from ocean.feature import parse_features

    constant = tuple(name for name in inputs if inputs[name].nunique() == 1)
    _, mapper = parse_features(inputs, encoded=constant, drop_constant=False)
    forest, encoded, feature_indices = (
        pipeline[-1],
        pipeline[0].transform(rows),
        _get_feature_indices(pipeline),
    )
    explainer, classes = (
        ConstraintProgrammingExplainer(forest, mapper=mapper),
        pipeline.predict(rows),
    )

    def explain(row: int) -> dict[str, Any]:
        start = perf_counter()
        result = explainer.explain(
            encoded[row], y=1 - int(classes[row]), norm=1, max_time=time_limit, num_workers=1
        )
        seconds = perf_counter() - start
        record = {"status": "optimal", "seconds": seconds}
        if explainer.get_solving_status() != "OPTIMAL":
            record = {"status": "timeout", "seconds": time_limit}
        if result is None:
            return record
        moved = ~np.isclose(result.x, encoded[row], rtol=0, atol=1e-9)
        refuted = bool(forest.predict(result.x[None])[0] == classes[row])
        return record | {"answer": len(set(feature_indices[moved])), "refuted": refuted}

    return explain


def prepare_ocean_distance(
    forest: Any, detector: Any, inputs: Any, rows: Any, time_limit: float
) -> Explain:
    """Minimise the unscaled L1 distance to class 1, optionally inside an isolation forest."""
    from ocean import ConstraintProgrammingExplainer
    from ocean.feature import parse_features

    mapper = parse_features(inputs, scale=False)[1]
    explainer = ConstraintProgrammingExplainer(forest, mapper=mapper, isolation=detector)

    def explain(row: int) -> dict[str, Any]:
        start = perf_counter()
        explainer.explain(rows[row], y=1, norm=1, max_time=time_limit, num_workers=1)
        seconds = perf_counter() - start
        if explainer.get_solving_status() != "OPTIMAL":
            return {"status": "timeout", "seconds": time_limit}
        return {"status": "optimal", "seconds": seconds, "answer": explainer.get_distance()}

    return explain


def prepare_dice(pipeline: Any, inputs: Any, labels: Any, rows: Any, time_limit: float) -> Explain:
    """Its default method, random sampling, asked for one counterfactual."""
    import dice_ml
    from dice_ml.explainer_interfaces.explainer_base import UserConfigValidationException

    numeric = list(inputs.select_dtypes("number"))
    texts = {name: object for name in inputs if inputs[name].dtype.kind == "O"}
    frame, rows = inputs.astype(texts).assign(outcome=labels), rows.astype(texts)
    data = dice_ml.Data(dataframe=frame, continuous_features=numeric, outcome_name="outcome")
    explainer = dice_ml.Dice(data, dice_ml.Model(pipeline, backend="sklearn"), method="random")

    def explain(row: int) -> dict[str, Any]:
        query, start = rows.iloc[[row]], perf_counter()
        try:
            result = explainer.generate_counterfactuals(query, total_CFs=1, random_seed=0)
        except UserConfigValidationException:
            return {"status": "none found", "seconds": perf_counter() - start}
        seconds, example = perf_counter() - start, result.cf_examples_list[0]
        sparse = example.final_cfs_df_sparse
        changed = (example.final_cfs_df if sparse is None else sparse)[list(inputs)].iloc[:1]
        changed = changed.astype(query.dtypes)
        return {
            "status": "feasible",
            "seconds": seconds,
            "answer": int((changed.to_numpy() != query.to_numpy()).sum()),
            "refuted": bool(pipeline.predict(changed)[0] == pipeline.predict(query)[0]),
        }

    return explain


def prepare_pyxai(
    pipeline: Any, inputs: Any, labels: Any, rows: Any, time_limit: float, **options: int
) -> Explain:
    """A forest's sufficient reason, or a booster's tree-specific one, which is all it offers."""
    del sys.argv[1:]  # it parses them on import
    from pyxai import Explaining, Learning

    encoded, feature_indices = pipeline[0].transform(rows), _get_feature_indices(pipeline)
    learner, model = Learning.ModelIO.import_models(pipeline[-1], instances_type="tabular")
    names = [f"f{feature}_{column}" for column, feature in enumerate(feature_indices)]
    learner.feature_names = model.learner_information.feature_names = [*names, "outcome"]
    kinds: dict[str, Any] = {"numerical": [], "binary": [], "categorical": {}}
    for feature, name in enumerate(inputs):
        column_names = [names[column] for column in np.flatnonzero(feature_indices == feature)]
        if len(column_names) > 1:
            kinds["categorical"][f"f{feature}_*"] = tuple(range(len(column_names)))
        else:
            kinds["numerical" if inputs[name].nunique() > 2 else "binary"] += column_names
    explainer = Explaining.initialize(model, features_type=kinds)
    find = partial(explainer.sufficient_reason, time_limit=time_limit)
    if hasattr(explainer, "tree_specific_reason"):
        # It makes 50 passes by default, but would use up any time limit that it was given.
        find = partial(explainer.tree_specific_reason, **options)

    def explain(row: int) -> dict[str, Any]:
        start = perf_counter()
        explainer.set_instance(encoded[row])
        reason = find()
        seconds = perf_counter() - start
        if reason is None:
            return {"status": "timeout", "seconds": time_limit}
        kept = sorted(
            {int(feature_indices[column - 1]) for column in model.get_id_features(reason)}
        )
        features = list(inputs.columns[kept])
        return {"status": "feasible", "seconds": seconds, "answer": len(kept), "features": features}

    return explain


def _get_feature_indices(pipeline: Any) -> Any:
    """Return the feature behind each encoded column."""
    (_, _, numeric), (_, encoder, _) = pipeline[0].transformers_
    widths = [1] * len(numeric) + [len(c) - (len(c) == 2) for c in encoder.categories_]
    return np.repeat(np.arange(len(widths)), widths)


def main(tool: str, job: str, results: str) -> None:
    warnings.simplefilter("ignore")
    arguments = pickle.loads(Path(job).read_bytes())
    tools: dict[str, Callable[..., Explain]] = {
        "OCEAN": prepare_ocean,
        "DiCE": prepare_dice,
        "PyXAI": prepare_pyxai,
    }
    tools["OCEAN, distance"] = prepare_ocean_distance
    tools["PyXAI, one pass"] = partial(prepare_pyxai, n_iterations=1)
    explain = tools[tool](**arguments)
    for row in range(len(arguments["rows"])):
        record = explain(row)
        with open(results, "a", encoding="utf-8") as file:
            print(json.dumps(record), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
