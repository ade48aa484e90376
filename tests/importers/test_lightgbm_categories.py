"""Ordered pandas categories are found among a LightGBM model's other columns."""

from itertools import product

import pandas as pd
import pytest

import sufficit as sf
from sufficit.importers.frameworks import get_schema

lightgbm = pytest.importorskip("lightgbm")


@pytest.mark.parametrize("options", [{}, {"categorical_feature": ["city", "code"]}])
@pytest.mark.parametrize("sizes", [["s", "m", "l"], [10, 30, 20], ["s", "m", "l", "xl"]])
def test_ordered_categories_beside_other_categorical_columns(sizes, options):
    plain = pd.DataFrame(
        product(range(3), sizes, "abcd", range(4)), columns=["n", "size", "city", "code"]
    )
    typed = plain.astype({"size": pd.CategoricalDtype(sizes, ordered=True), "city": "category"})
    labels = typed["size"].cat.codes + (plain.city == "b") + (plain.code == 2) + plain.n > 2
    model = lightgbm.LGBMClassifier(
        n_estimators=8, min_child_samples=1, min_data_per_group=1, n_jobs=1, verbose=-1
    )
    expected = model.fit(typed, labels, **options).predict(typed)
    for data in typed, plain:
        explainer = sf.Explainer(model, data)
        assert (
            explainer.space.describe_domain(1) == sizes and explainer.space.get_kind(1) == "ordinal"
        )
        assert [explainer.predict(row) for row in data[::17].to_dict("records")] == expected[
            ::17
        ].tolist()
        assert explainer.count(epsilon=0).value == expected.sum()
    if options and len(sizes) == 4:
        return  # without data, `city` and `code` fit the stored labels equally well
    schema = get_schema(model)
    for index, name in enumerate(plain):
        assert set(getattr(schema.categories.get(index), "known", ())) <= set(plain[name])
    assert 1 in schema.opaque_columns or schema.categories[1].known == tuple(sizes)
