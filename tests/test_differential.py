import differential
import numpy as np
import pytest
from helpers.reference_models import build_rounding_model

SEED_COUNTS = {"boolean": 6, "enumerated": 6, "real": 8, "onnx": 4}


@pytest.mark.parametrize("family", differential.CHECKS)
def test_sample_of_the_differential_run_has_no_failure(family):
    report = differential.RunReport()
    for seed in range(SEED_COUNTS.get(family, 2)):
        differential.CHECKS[family][1](seed, report)
    assert report.cases.total() and report.failures + report.timeouts == []


def test_monotonicity_on_a_small_domain_follows_the_models_rounding():
    reference = build_rounding_model(22)
    assert (np.diff(reference.grid, axis=1) < 0).any()
    assert not reference.explainer.check_monotone(1)
