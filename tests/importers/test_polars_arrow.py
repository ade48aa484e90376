"""Polars and PyArrow tables give the answers that pandas gives, and rows keep their type."""

import json

import numpy as np
import pyarrow as pa
import pytest
from helpers.transformer_models import fit_transformer_model

import sufficit as sf

pl = pytest.importorskip("polars")
MODEL, DATA = fit_transformer_model("log1p", "linear", seed=3)
FRAME = pl.from_pandas(DATA).with_columns(pl.col("age").cast(pl.Int32), note=pl.lit("keep"))
TABLES = {
    "polars": FRAME,
    "enum": FRAME.with_columns(pl.col("city").cast(pl.Enum(["a", "b", "c"]))),
    "arrow": FRAME.to_arrow(),
    "record batch": FRAME.to_arrow().to_batches()[0],
}


@pytest.mark.parametrize("name", TABLES)
def test_changed_row_has_the_type_and_schema_of_the_input(name):
    table, reference = TABLES[name], sf.Explainer(MODEL, DATA)
    explainer = sf.Explainer(MODEL, table)
    for index in range(0, len(DATA), 9):
        row = table.slice(index, 1)
        change = explainer.minimum_change(row)
        assert change.size == reference.minimum_change(DATA.iloc[[index]]).size
        assert type(change.instance) is type(row) and change.instance.schema == row.schema
        assert MODEL.predict(change.instance.to_pandas()) == change.new_label
    assert json.loads(json.dumps(change.to_dict()))["instance"]["note"] == "keep"


def test_lazy_frame_and_model_fitted_on_polars():
    pytest.importorskip("sklearn", minversion="1.10")  # 1.8 cannot fit this on polars 2
    model, _ = fit_transformer_model("yeo-johnson", "forest", seed=3)
    model.set_output(transform="polars").fit(FRAME.drop("note"), MODEL.predict(DATA))
    explainer = sf.Explainer(model, FRAME.lazy())
    assert explainer.count(epsilon=0).value == model.predict(FRAME).sum()
    assert model.predict(explainer.minimum_change(FRAME[0]).instance) != model.predict(FRAME[0])


def test_column_is_widened_only_if_the_value_does_not_fit():
    explainer = sf.Explainer(sf.Perceptron([1, 0], -300), domains={"u": (0, 999), "v": (0, 1)})
    for row in (
        pl.DataFrame(np.int8([[1, 1]]), ["u", "v"]),
        pa.table({"u": np.int8([1]), "v": np.int8([1])}),
    ):
        assert explainer.minimum_change(row).instance.to_pandas().dtypes.tolist() == [
            np.int64,
            np.int8,
        ]
    with pytest.raises(sf.InputError, match="one row"):
        explainer.predict(pl.DataFrame({"u": [1, 2], "v": [0, 1]}))


def test_sparse_explanation_passes_a_function_the_type_of_data():
    def score_rows(rows):
        return rows.select(2.0 * (pl.col("city") == "a").cast(pl.Float64)).to_numpy()

    result = sf.sparse_explanation(score_rows, FRAME[0], FRAME, k=1)
    assert [term.text for term in result.terms] == ["city = a"]
