"""Simulated annealing on the columns of a `ReluProgram`, warm-started from the best points."""

import numpy as np

from ....runtime.arrays import Floats, Ints
from ....runtime.jit.cache import kernel
from ....runtime.jit.inline import subroutine
from ....runtime.jit.struct import FloatMatrix, FloatTensor, FloatVector, IntVector, Struct
from .program import ReluProgram
from .vectors import add_scaled, copy_vector, fill_vector

_MAX_COLD_SWEEPS = 8
_MAX_WORK = 500_000_000


class AnnealingState(Struct):
    low: FloatVector
    high: FloatVector
    """The box of the columns."""
    seed: int
    remaining_work: int
    """In multiplications. At 0, points are no longer moved."""
    trial: FloatVector
    gradient: FloatVector
    point: FloatVector

    def __init__(self, low: Floats, high: Floats) -> None:
        super().__init__(low=low, high=high, seed=1)
        self.trial, self.gradient, self.point = np.zeros((3, len(low)))


class PointPool(Struct):
    """The best points found for each disjunct `d`, whose rows are `start[d]:start[d + 1]`."""

    points: FloatTensor
    margins: FloatMatrix
    start: IntVector

    def __init__(self, points: Floats, margins: Floats, start: Ints) -> None:
        super().__init__(points=points, margins=margins, start=start)


@subroutine
def _sample_uniform(state: AnnealingState) -> float:
    state.seed = state.seed * 6364136223846793005 + 1442695040888963407
    return float(((state.seed >> 24) & 0xFFFFFFFF) + 0.5) / 2**32


@subroutine
def _evaluate_rows(program: ReluProgram, point: Floats) -> None:
    """Compute the value of each row, and store it after the columns in `point`."""
    n, m = program.n_columns, len(program.bias)
    values = point[n:]
    copy_vector(values, program.bias)
    for v in range(n + program.n_neurons):
        output = point[v] if v < n - 1 else max(point[v], 0.0) if v >= n else 0.0
        if output != 0:
            add_scaled(values, output, program.columns[v], m)


@subroutine
def _find_minimum(values: Floats, start_index: int, end_index: int) -> tuple[int, float]:
    row, min_value = -1, np.inf
    for j in range(start_index, end_index):
        if not values[j] >= min_value:
            row, min_value = j, values[j]
    return row, min_value


@subroutine
def _evaluate_step(
    program: ReluProgram, values: Floats, trial: Floats, column: int, step: float
) -> int:
    """Store in `trial` the rows' `values` after adding `step` to `column`. Return the work."""
    n, m, source, first_row = program.n_columns, len(values), program.columns[column], 0
    copy_vector(trial[:m], values)
    add_scaled(trial, step, source, m)
    products = 20 * m
    for k in range(program.n_neurons):
        change = max(trial[k], 0.0) - max(values[k], 0.0)
        if change != 0:
            while first_row < m and program.row_length[first_row] <= n + k:
                first_row += 1
            add_scaled(trial[first_row:], change, program.columns[n + k, first_row:], m - first_row)
            products += m - first_row + 50
    return products


@subroutine
def _anneal_point(
    program: ReluProgram,
    state: AnnealingState,
    point: Floats,
    start_index: int,
    end_index: int,
    initial_temperature: float,
    sweeps: int,
) -> float:
    """Maximise the minimum of the rows `start_index:end_index` from an evaluated `point`; return
    it.

    `initial_temperature` is relative to the mean gain of a move, and falls to 0 over `sweeps`.
    """
    n, low, high, gradient = program.n_columns, state.low, state.high, state.gradient
    values = point[n:]
    row, margin = _find_minimum(values, start_index, end_index)
    for sweep in range(sweeps + _MAX_COLD_SWEEPS if row >= 0 else 0):
        if state.remaining_work <= 0:
            break
        state.remaining_work -= program.rows.size // 2 + 50 * n
        fill_vector(gradient, 0.0)
        add_scaled(gradient, 1.0, program.rows[row], program.row_length[row])
        for k in range(program.n_neurons - 1, -1, -1):
            if values[k] > 0 and gradient[n + k] != 0:
                add_scaled(gradient, gradient[n + k], program.rows[k], program.row_length[k])
        mean_gain, free_count = 0.0, 1e-9
        for i in range(n - 1):
            mean_gain += abs(gradient[i]) * (high[i] - low[i])
            free_count += high[i] > low[i]
        mean_gain /= free_count
        temperature = mean_gain * initial_temperature * max(sweeps - sweep, 0) / max(sweeps, 1)
        previous_margin = margin
        for i in range(n - 1):
            if low[i] == high[i] or state.remaining_work <= 0:
                continue
            should_increase = point[i] == low[i] or (point[i] < high[i] and gradient[i] > 0)
            target = high[i] if should_increase else low[i]
            # A phase change can make a move better than the gradient predicts.
            predicted_gain = gradient[i] * (target - point[i]) + 0.15 * mean_gain
            if predicted_gain < -5 * temperature:
                continue
            threshold = temperature * np.log(_sample_uniform(state)) if temperature else 1e-14
            for _ in range(2 if predicted_gain >= threshold else 0):
                state.remaining_work -= _evaluate_step(
                    program, values, state.trial, i, target - point[i]
                )
                worst, min_value = _find_minimum(state.trial, start_index, end_index)
                if min_value - margin > threshold:
                    row, margin, point[i] = worst, min_value, target
                    copy_vector(values, state.trial)
                    break
                step = (target - point[i]) * _sample_uniform(state)
                step = np.rint(step) if program.integral[i] else step
                target = min(max(point[i] + step, low[i]), high[i])
                if (high[i] - low[i] == 1 and program.integral[i]) or gradient[i] * step <= 0:
                    break
        if sweep >= sweeps and not margin > previous_margin + 0.01 * mean_gain:
            break
    return margin


@kernel(_nrt=False)
def improve_point(
    program: ReluProgram, state: AnnealingState, point: Floats, work_limit: int
) -> float:
    """Anneal `point` for at most `work_limit` multiplications, and return its smallest margin."""
    state.remaining_work = work_limit
    _evaluate_rows(program, point)
    initial_temperature = 0.5 * _sample_uniform(state)
    return _anneal_point(
        program, state, point, program.n_neurons, len(program.bias), initial_temperature, 2
    )


@subroutine
def _insert_point(points: Floats, margins: Floats, point: Floats, margin: float) -> None:
    """Replace the worst of `points` by `point`, if that is better and not a duplicate."""
    for k in range(len(margins)):
        if abs(margins[k] - margin) < 1e-12:
            return
    worst, min_value = _find_minimum(margins, 0, len(margins))
    if margin > min_value:
        copy_vector(points[worst], point)
        margins[worst] = margin


@subroutine
def _try_column_bounds(
    program: ReluProgram,
    state: AnnealingState,
    pool: PointPool,
    column: int,
    use_local_search: bool,
) -> bool:
    """Set `column` to each of its bounds in each point of `pool`. Return whether one is a solution.

    With `use_local_search`, promising points are also optimised in the other columns.
    """
    n, point, low, high = program.n_columns, state.point, state.low[column], state.high[column]
    for disjunct in range(len(pool.points)):
        start_index, end_index = pool.start[disjunct], pool.start[disjunct + 1]
        for k in range(pool.points.shape[1]):
            member = pool.points[disjunct, k]
            for end in (low, high):
                if end == member[column]:
                    continue
                _evaluate_step(program, member[n:], point[n:], column, end - member[column])
                margin = _find_minimum(point[n:], start_index, end_index)[1]
                previous_margin = pool.margins[disjunct, k]
                is_promising = (
                    use_local_search
                    and max(margin, previous_margin) + 2 * abs(margin - previous_margin) > 0
                )
                if not (is_promising or margin > previous_margin):
                    continue
                copy_vector(point[:n], member)
                point[column] = end
                if is_promising:
                    state.low[column] = state.high[column] = end
                    margin = _anneal_point(program, state, point, start_index, end_index, 0.0, 0)
                    state.low[column], state.high[column] = low, high
                if margin > previous_margin and (use_local_search or margin > 0):
                    copy_vector(member, point)
                    pool.margins[disjunct, k] = margin
                    if margin > 0:
                        return True
    return False


@kernel(_nrt=False)
def update_pool(
    program: ReluProgram, state: AnnealingState, pool: PointPool, column: int, restart_budget: int
) -> int:
    """Improve `pool` after `column` was freed, or re-evaluate it if `column` is -1.

    Stop at the first positive margin. Return the part of `restart_budget` that restarts left.
    """
    point, start, margins = state.point, pool.start, pool.margins
    count, size = margins.shape
    state.remaining_work = _MAX_WORK
    if column < 0:
        for disjunct in range(count):
            for k in range(size):
                member = pool.points[disjunct, k]
                _evaluate_rows(program, member)
                margins[disjunct, k] = _anneal_point(
                    program, state, member, start[disjunct], start[disjunct + 1], 0.0, 0
                )
        return restart_budget
    for attempt in range(2):
        if _try_column_bounds(program, state, pool, column, attempt > 0):
            return restart_budget
    while restart_budget > 0 and state.remaining_work > 0:
        disjunct, k, best_margin = 0, 0, -np.inf
        for _ in range(4):
            other_disjunct = int(_sample_uniform(state) * count)
            other = int(_sample_uniform(state) * size)
            if margins[other_disjunct, other] > best_margin:
                disjunct, k, best_margin = other_disjunct, other, margins[other_disjunct, other]
        copy_vector(point, pool.points[disjunct, k])
        initial_temperature = 0.03 * 100.0 ** _sample_uniform(state)
        work_limit = state.remaining_work
        margin = _anneal_point(
            program,
            state,
            point,
            start[disjunct],
            start[disjunct + 1],
            initial_temperature,
            int(1 + 3 * initial_temperature**0.5),
        )
        restart_budget -= work_limit - state.remaining_work + 1000
        _insert_point(pool.points[disjunct], margins[disjunct], point, margin)
        if margin > 0:
            break
    return restart_budget
