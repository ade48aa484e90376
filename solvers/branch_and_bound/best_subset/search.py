"""The driver of the best-subset kernels, which checks the deadline between slices of work."""

from typing import NamedTuple

import numpy as np

from ....errors import UnsupportedError
from ....runtime.arrays import Ints
from ....runtime.clock import Deadline
from ....runtime.jit.status import KernelStatus
from . import kernel
from .problem import SubsetFit, SubsetProblem

_SLICE_WORK = 2_000_000
_MAX_ENTRIES = 2**28
TARGET_CANDIDATE_COUNT = 16


def find_best_subset(problem: SubsetProblem, deadline: Deadline) -> SubsetFit:
    """Return the optimum or, at `deadline`, the incumbent and a lower bound."""
    if problem.k == len(problem):
        return problem.solve_dense(deadline)
    if problem.k == 1:
        return _find_best_completion(problem, [])
    tree = _build_tree(problem, problem.select_initial_support())
    while not (is_complete := _run_slice(tree, 0)) and not deadline.expired:
        pass
    weights, error = problem.refit(np.sort(tree.best_support))
    return SubsetFit(weights, error if is_complete else min(error, tree.lower_bound), is_complete)


def _run_slice(tree: kernel.SubsetTree, root_level: int) -> bool:
    """Return whether the search below `root_level` is complete."""
    return kernel.explore_nodes(tree, _SLICE_WORK, root_level) is KernelStatus.EXHAUSTED


def search_supports_with_first(
    problem: SubsetProblem, slices: int, deadline: Deadline
) -> SubsetFit:
    """Search the supports that contain feature 0 for at most `slices` slices. `k` must be >= 2."""
    if problem.k == len(problem):
        return problem.solve_dense(deadline)
    if problem.k == 2:
        return _find_best_completion(problem, [0])
    tree = _build_tree(problem, np.arange(problem.k))
    kernel.create_child(tree, 0, 0)
    tree.level = 1
    for _ in range(slices):
        if (is_complete := _run_slice(tree, 1)) or deadline.expired:
            break
    return SubsetFit(problem.refit(np.sort(tree.best_support))[0], 0.0, is_complete)


class ProbingResult(NamedTuple):
    """Any better support contains `required`, is within `candidates`, and obeys `lower_bound`."""

    required: Ints
    candidates: Ints
    lower_bound: float


def probe_features(problem: SubsetProblem, support: Ints, deadline: Deadline) -> ProbingResult:
    """Presolve by probing: fix each feature in and out, with `support` as the incumbent.

    While more than `TARGET_CANDIDATE_COUNT` candidates remain, the probes are nested.
    """
    if problem.k < 2:
        return ProbingResult(support[:0], np.arange(len(problem)), 0.0)
    tree = _build_tree(problem, support)
    kernel.screen_candidates(tree, 0)
    bound = min(tree.lower_bound, tree.best_error)
    level, is_open = _probe_level(tree, 0, 1, deadline)
    for depth in (2, 3):
        if is_open and tree.candidate_count[level] > TARGET_CANDIDATE_COUNT:
            level, is_open = _probe_level(tree, level, depth, deadline, TARGET_CANDIDATE_COUNT)
    candidates = tree.feature[
        level, tree.candidates[level, : tree.candidate_count[level] if is_open else 0]
    ]
    return ProbingResult(tree.support[:level], np.union1d(tree.support[:level], candidates), bound)


def _probe_level(
    tree: kernel.SubsetTree, level: int, depth: int, deadline: Deadline, target_count: int = 0
) -> tuple[int, bool]:
    """Select the required features, and remove refuted ones down to `target_count` candidates.

    Return the level reached, and whether a better support may still exist.
    """
    while kernel.screen_candidates(tree, level):
        if not depth or len(tree.support) - level <= 2 or deadline.expired:
            return level, True
        indices = tree.candidates[level, : tree.candidate_count[level]].copy()
        _set_candidates(tree, level, indices[1:])
        is_required = not kernel.screen_candidates(tree, level)
        _set_candidates(tree, level, indices)
        if is_required:
            kernel.create_child(tree, level, indices[0])
            level += 1
            continue
        kept = indices
        for index in indices[::-1].tolist():
            if deadline.expired or len(kept) <= target_count:
                return level, True
            kernel.create_child(tree, level, index)
            if not _probe_level(tree, level + 1, depth - 1, deadline)[1]:
                _set_candidates(tree, level, kept := kept[kept != index])
        if len(kept) == len(indices):
            return level, True
    return level, False


def _set_candidates(tree: kernel.SubsetTree, level: int, indices: Ints) -> None:
    tree.candidates[level, : len(indices)], tree.candidate_count[level] = indices, len(indices)


def _find_best_completion(problem: SubsetProblem, partial_support: list[int]) -> SubsetFit:
    supports = (
        np.array([*partial_support, last]) for last in range(len(partial_support), len(problem))
    )
    return SubsetFit(*min(map(problem.refit, supports), key=lambda fit: fit[1]), True)


def _build_tree(problem: SubsetProblem, incumbent: Ints) -> kernel.SubsetTree:
    d, k = len(problem), problem.k
    levels = k - 1
    if levels * d * d > _MAX_ENTRIES:
        raise UnsupportedError(f"a search for {k} of {d} features needs over 2 GB; lower k")
    diagonal = problem.gram.diagonal()
    error = problem.refit(incumbent)[1]
    side = min(d, kernel.MAX_REGRESSION_SIZE) + 2
    tree = kernel.SubsetTree(
        gram=np.ascontiguousarray(problem.gram),
        linear=np.ascontiguousarray(problem.linear),
        anchor=np.ascontiguousarray(problem.anchor),
        constant=problem.constant,
        total=problem.total,
        tolerance=problem.tolerance,
        min_pivot=1e-8 * np.maximum(diagonal, 1e-8 * (diagonal.mean() or 1.0)),
        matrix=np.empty((levels, d, d)),
        g=np.tile(problem.linear, (levels, 1)),
        e=np.tile(problem.anchor, (levels, 1)),
        terms=np.array([(problem.constant, problem.total, 0, 0)] * levels, kernel.NodeTerms.dtype),
        mu=np.zeros((levels, d)),
        feature=np.tile(np.arange(d), (levels, 1)),
        candidates=np.tile(np.arange(d), (levels, 1)),
        candidate_count=np.full(levels, d),
        support=np.zeros(k, np.int64),
        best_support=incumbent.copy(),
        best_error=error,
        cutoff=error * (1 - kernel.RELATIVE_GAP) - problem.tolerance,
        beta=np.empty(d),
        gain=np.empty(d),
        scale=np.empty(d),
        top_gains=np.empty((d + 2, k)),
        factor=np.empty((side, side)),
    )
    tree.matrix[0] = problem.gram
    return tree
