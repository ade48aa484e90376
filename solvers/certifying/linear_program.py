"""A HiGHS linear program whose duals become the multipliers of a certificate."""

from typing import Any, NamedTuple

import highspy
import numpy as np
from scipy.sparse import csr_array

from ...runtime.arrays import Floats
from ...runtime.clock import Deadline


class LpSolution(NamedTuple):
    values: Floats | None
    """`None` if the program is infeasible; `duals` is then a Farkas ray."""
    duals: Floats


class LinearProgram:
    """Maximises the last variable. Its duals are only proposals, which the checker's code tests."""

    def __init__(
        self, matrix: Any, row_bounds: tuple[Floats, Floats], bounds: tuple[Floats, Floats]
    ) -> None:
        matrix = csr_array(matrix)
        self._highs: Any = highspy.Highs()  # type: ignore[no-untyped-call]
        self._highs.setOptionValue("output_flag", False)
        self._highs.setOptionValue("presolve", "off")
        row_count, column_count = matrix.shape
        costs, integrality = np.zeros(column_count), np.zeros(column_count, np.int32)
        costs[-1] = -1
        self._highs.passModel(
            *(column_count, row_count, matrix.nnz, 2, 1, 0.0, costs, *bounds, *row_bounds),
            *(matrix.indptr.astype(np.int32), matrix.indices.astype(np.int32), matrix.data),
            integrality,
        )

    def set_bounds(self, low: Floats, high: Floats) -> None:
        self._highs.changeColsBounds(len(low), np.arange(len(low), dtype=np.int32), low, high)

    def solve(self, deadline: Deadline) -> LpSolution | None:
        highs = self._highs
        highs.setOptionValue("time_limit", highs.getRunTime() + deadline.remaining_seconds)
        highs.run()
        if highs.getModelStatus() == highspy.HighsModelStatus.kOptimal:
            solution = highs.getSolution()
            return LpSolution(np.array(solution.col_value), np.array(solution.row_dual))
        if highs.getModelStatus() == highspy.HighsModelStatus.kInfeasible:
            _, has_ray, ray = highs.getDualRay()
            return LpSolution(None, np.array(ray)) if has_ray else None
        return None
