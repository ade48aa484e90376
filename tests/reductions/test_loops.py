import pytest
from helpers import brute_force as brute
from helpers.agreement import assert_solver_agrees
from helpers.enumeration_solver import EnumerationSolver


@pytest.mark.parametrize("kind", brute.KINDS)
@pytest.mark.parametrize("seed", range(25))
def test_queries_require_only_oracle_find(kind, seed):
    assert_solver_agrees(EnumerationSolver(), kind, seed, max_features=6)
