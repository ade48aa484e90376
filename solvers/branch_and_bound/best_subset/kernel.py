"""Branch and bound over the supports of a best-subset regression.

A node has selected `level` features, and selects `slots` more from its candidates. With a
Lagrange multiplier λ on the equality, and the selected weights eliminated, its error is at least

    gg + 2λ·ge + λ²·ee + uᵀMu - 2βᵀu,      β = G + λE,

over the weights u of the candidates. The box enters as `μ(u² - 1) <= 0` for any μ >= 0, which
increases a diagonal entry of M. That also keeps every pivot positive when columns are dependent.

The main bound distributes each candidate's diagonal terms over its `slots - 1` partners. The
error is then a sum over the pairs in the support, and each pair is minimised in closed form.
"""

import numpy as np

from ....runtime.arrays import Floats
from ....runtime.jit.cache import kernel
from ....runtime.jit.inline import subroutine
from ....runtime.jit.status import KernelStatus
from ....runtime.jit.struct import (
    FloatMatrix,
    FloatTensor,
    FloatVector,
    IntMatrix,
    IntVector,
    Record,
    RecordVector,
    Struct,
)
from .active_set import fit_support

RELATIVE_GAP = 1e-9
_ROUNDING = 1e-13
MAX_REGRESSION_SIZE = 160


class NodeTerms(Record):
    """The terms of a node's bound that do not depend on the candidates' weights."""

    gg: float
    ge: float
    ee: float
    multiplier: float
    """The latest λ."""


class SubsetTree(Struct):
    """The problem, one open node per level, and scratch memory."""

    gram: FloatMatrix
    linear: FloatVector
    anchor: FloatVector
    constant: float
    total: float
    tolerance: float
    """Improvements smaller than this are rounding error."""
    min_pivot: FloatVector
    matrix: FloatTensor
    g: FloatMatrix
    e: FloatMatrix
    mu: FloatMatrix
    terms: RecordVector[NodeTerms]
    feature: IntMatrix
    """Per level, the feature index each index of `matrix`, `g`, `e` and `mu`."""
    candidates: IntMatrix
    """Per level, the `candidate_count` indices that may join the support, by descending gain."""
    candidate_count: IntVector
    support: IntVector
    best_support: IntVector
    best_error: float
    cutoff: float
    """A node whose bound reaches this is pruned."""
    lower_bound: float
    level: int
    beta: FloatVector
    gain: FloatVector
    scale: FloatVector
    top_gains: FloatMatrix
    factor: FloatMatrix


@subroutine
def _compute_boxed_gain(beta: float, curvature: float) -> float:
    """The maximum of `2·beta·t - curvature·t²` over `|t| <= 1`."""
    return beta * beta / curvature if abs(beta) < curvature else 2 * abs(beta) - curvature


@subroutine
def _maximize_over_multiplier(gg: float, ge: float, ee: float) -> float:
    return gg - ge * ge / ee if ee < 0 else gg


@subroutine
def _insert_sorted(top_gains: Floats, row: int, size: int, value: float) -> None:
    """Insert `value` into the descending `top_gains[row, :size]`, whose last entry it exceeds."""
    index = size - 1
    while index > 0 and top_gains[row, index - 1] < value:
        top_gains[row, index] = top_gains[row, index - 1]
        index -= 1
    top_gains[row, index] = value


@subroutine
def _rank_candidates(tree: SubsetTree, level: int, multiplier: float, sorted_count: int) -> None:
    """Compute each candidate's individual gain, and sort the best `sorted_count` to the front."""
    candidates, gain = tree.candidates[level], tree.gain
    for a in range(tree.candidate_count[level]):
        i = candidates[a]
        tree.beta[i] = tree.g[level, i] + multiplier * tree.e[level, i]
        gain[i] = _compute_boxed_gain(tree.beta[i], tree.matrix[level, i, i])
        index = min(a, sorted_count)
        candidates[a] = candidates[index]
        while index > 0 and gain[candidates[index - 1]] < gain[i]:
            candidates[index] = candidates[index - 1]
            index -= 1
        candidates[index] = i


@subroutine
def _choose_multipliers(tree: SubsetTree, level: int, slots: int) -> None:
    """Choose λ and μ as if M were diagonal, and sort the candidates. Any choice is valid."""
    ge, ee, multiplier = tree.terms[level].ge, tree.terms[level].ee, tree.terms[level].multiplier
    low, high, best, best_multiplier = -np.inf, np.inf, -np.inf, multiplier
    for _ in range(12 if level == 0 else 5):
        _rank_candidates(tree, level, multiplier, slots)
        value = multiplier * (2 * ge + multiplier * ee)
        gradient = ge + multiplier * ee
        second_derivative = -ee
        fallback_step = abs(multiplier)
        for a in range(slots):
            i = tree.candidates[level, a]
            beta = tree.beta[i]
            curvature = tree.matrix[level, i, i]
            equality_weight = tree.e[level, i]
            value -= tree.gain[i]
            fallback_step += abs(curvature)
            if abs(beta) < curvature:
                gradient -= equality_weight * beta / curvature
                second_derivative += equality_weight * equality_weight / curvature
            else:
                gradient -= equality_weight if beta > 0 else -equality_weight
        if value > best:
            best, best_multiplier = value, multiplier
        if gradient * gradient <= 1e-12 * second_derivative * tree.best_error:
            break
        low, high = (multiplier, high) if gradient > 0 else (low, multiplier)
        multiplier += (
            gradient / second_derivative
            if second_derivative > 0
            else fallback_step
            if gradient > 0
            else -fallback_step
        )
        if not low < multiplier < high:
            multiplier = (low + high) / 2
        if not abs(multiplier) < 1e100:
            break
    tree.terms[level].multiplier = best_multiplier
    _rank_candidates(tree, level, best_multiplier, tree.candidate_count[level])
    for a in range(tree.candidate_count[level]):
        i = tree.candidates[level, a]
        required_pivot = max(abs(tree.beta[i]), tree.min_pivot[tree.feature[level, i]])
        tree.mu[level, i] = max(0.0, required_pivot - tree.matrix[level, i, i])


@kernel(_nrt=False, fastmath={"reassoc", "contract"})
def _is_pruned_by_regression(tree: SubsetTree, level: int) -> bool:
    """Return whether the regression on all candidates has an error of at least `cutoff`."""
    size, factor = tree.candidate_count[level], tree.factor
    if size > MAX_REGRESSION_SIZE:
        return False
    gg, ge, ee = tree.terms[level].gg, tree.terms[level].ge, tree.terms[level].ee
    for a in range(size):
        i = tree.candidates[level, a]
        g, e, pivot = tree.g[level, i], tree.e[level, i], tree.matrix[level, i, i]
        for b in range(a):
            entry = tree.matrix[level, i, tree.candidates[level, b]]
            for c in range(b):
                entry -= factor[a, c] * factor[b, c]
            factor[a, b] = entry = entry * factor[b, b]
            pivot -= entry * entry
            g -= entry * factor[size, b]
            e -= entry * factor[size + 1, b]
        mu = max(0.0, tree.min_pivot[tree.feature[level, i]] - pivot)
        factor[a, a] = 1 / np.sqrt(pivot + mu)
        factor[size, a] = g = g * factor[a, a]
        factor[size + 1, a] = e = e * factor[a, a]
        gg, ge, ee = gg - mu - g * g, ge - g * e, ee - e * e
        if _maximize_over_multiplier(gg, ge, ee) < tree.cutoff:
            return False
    return True


@subroutine
def _compute_pair_gains(tree: SubsetTree, level: int, partners: int) -> None:
    """Store each candidate's `partners` largest pair gains, times `partners`, in `top_gains`."""
    size = tree.candidate_count[level]
    candidates = tree.candidates[level]
    matrix = tree.matrix[level]
    mu = tree.mu[level]
    top_gains, scale, beta = tree.top_gains, tree.scale, tree.beta
    for a in range(size):
        i = candidates[a]
        scale[i] = 1 / np.sqrt(matrix[i, i] + mu[i])
        for c in range(partners):
            top_gains[a, c] = -np.inf
    for a in range(size):
        i = candidates[a]
        first, row_scale = beta[i] * scale[i], partners * scale[i]
        for b in range(a + 1, size):
            j = candidates[b]
            second, coupling = beta[j] * scale[j], row_scale * matrix[i, j] * scale[j]
            determinant, residual = 1 - coupling * coupling, second - coupling * first
            gain = (
                first * first + residual * residual / determinant + mu[i] + mu[j]
                if determinant > 1e-3
                else np.inf
            )
            if determinant < 0.2:  # the pair is nearly concave, so only the box limits its gain
                overlap = partners * abs(matrix[i, j])
                boxed = _compute_boxed_gain(beta[i], matrix[i, i] - overlap)
                gain = min(gain, boxed + _compute_boxed_gain(beta[j], matrix[j, j] - overlap))
            if gain > top_gains[a, partners - 1]:
                _insert_sorted(top_gains, a, partners, gain)
            if gain > top_gains[b, partners - 1]:
                _insert_sorted(top_gains, b, partners, gain)


@subroutine
def _prune_candidates(tree: SubsetTree, level: int, slots: int) -> float:
    """Remove the candidates that are in no support below `cutoff`, and return the node's bound."""
    size, partners, top_gains = tree.candidate_count[level], slots - 1, tree.top_gains
    _compute_pair_gains(tree, level, partners)
    # Two spare rows rank the candidates: by all their partners, and by all but the weakest.
    full_row, partial_row = size, size + 1
    for c in range(slots):
        top_gains[full_row, c] = top_gains[partial_row, c] = -np.inf
    for a in range(size):
        gain = 0.0
        for c in range(partners - 1):
            gain += top_gains[a, c] / (2 * partners)
        if gain > top_gains[partial_row, partners - 1]:
            _insert_sorted(top_gains, partial_row, partners, gain)
        tree.gain[a] = gain = gain + top_gains[a, partners - 1] / (2 * partners)
        if gain > top_gains[full_row, partners]:
            _insert_sorted(top_gains, full_row, slots, gain)
    top_full_gain = top_partial_gain = 0.0
    for c in range(partners):
        top_full_gain += top_gains[full_row, c]
        top_partial_gain += top_gains[partial_row, c]
    multiplier = tree.terms[level].multiplier
    gg, ge, ee = (tree.terms[level].gg, 2 * multiplier * tree.terms[level].ge, tree.terms[level].ee)
    ee *= multiplier * multiplier
    base = gg + ge + ee - _ROUNDING * (abs(gg) + abs(ge) + abs(ee) + abs(top_full_gain))
    kept, bound = 0, np.inf
    for a in range(size):
        candidate_gain = tree.gain[a]
        value = base - min(
            top_full_gain + min(candidate_gain, top_gains[full_row, partners]),
            2 * candidate_gain + top_partial_gain,
        )
        if not value >= tree.cutoff:
            tree.candidates[level, kept] = tree.candidates[level, a]
            kept, bound = kept + 1, min(bound, value)
    tree.candidate_count[level] = kept
    return bound


@kernel(_nrt=False)
def screen_candidates(tree: SubsetTree, level: int) -> bool:
    """Prune a node's candidates repeatedly. Return whether it may contain a better support."""
    slots = len(tree.support) - level
    while tree.candidate_count[level] >= slots:
        previous_count = tree.candidate_count[level]
        _choose_multipliers(tree, level, slots)
        if _is_pruned_by_regression(tree, level):
            return False
        bound = _prune_candidates(tree, level, slots)
        if level == 0:
            tree.lower_bound = max(tree.lower_bound, bound)
        if tree.candidate_count[level] > 0.8 * previous_count:
            return bool(tree.candidate_count[level] >= slots)
    return False


@kernel(_nrt=False)
def create_child(tree: SubsetTree, level: int, index: int) -> None:
    """Build level `level + 1`, whose support includes the candidate `index`."""
    matrix, child, size = tree.matrix[level], level + 1, 0
    pivot = matrix[index, index] + tree.mu[level, index]
    g, e = tree.g[level, index], tree.e[level, index]
    tree.support[level] = tree.feature[level, index]
    tree.terms[child].gg = tree.terms[level].gg - tree.mu[level, index] - g * g / pivot
    tree.terms[child].ge = tree.terms[level].ge - g * e / pivot
    tree.terms[child].ee = tree.terms[level].ee - e * e / pivot
    tree.terms[child].multiplier = tree.terms[level].multiplier
    indices = tree.candidates[child]
    for a in range(tree.candidate_count[level]):
        if tree.candidates[level, a] != index:
            indices[size] = tree.candidates[level, a]
            tree.scale[size] = matrix[index, tree.candidates[level, a]]
            size += 1
    for a in range(size):
        i = indices[a]
        ratio = tree.scale[a] / pivot
        tree.g[child, a] = tree.g[level, i] - ratio * g
        tree.e[child, a] = tree.e[level, i] - ratio * e
        tree.feature[child, a] = tree.feature[level, i]
        for b in range(size):
            tree.matrix[child, a, b] = matrix[i, indices[b]] - ratio * tree.scale[b]
    for a in range(size):
        indices[a] = a
    tree.candidate_count[child] = size


@subroutine
def _pop_candidate(tree: SubsetTree, level: int) -> None:
    tree.candidate_count[level] -= 1
    for a in range(tree.candidate_count[level]):
        tree.candidates[level, a] = tree.candidates[level, a + 1]


@subroutine
def _find_next_partner(tree: SubsetTree, level: int, previous_partner: int) -> int:
    """With two slots left, return the next partner of the first candidate below `cutoff`, or -1."""
    i = tree.candidates[level, 0]
    pivot, g, e = tree.matrix[level, i, i] + tree.mu[level, i], tree.g[level, i], tree.e[level, i]
    inverse = 1 / pivot
    gg = tree.terms[level].gg - tree.mu[level, i] - g * g * inverse
    ge, ee = tree.terms[level].ge - g * e * inverse, tree.terms[level].ee - e * e * inverse
    for b in range(previous_partner + 1, tree.candidate_count[level]):
        j = tree.candidates[level, b]
        ratio = tree.matrix[level, i, j] * inverse
        residual = tree.matrix[level, j, j] - ratio * tree.matrix[level, i, j]
        mu = max(tree.mu[level, j], tree.min_pivot[tree.feature[level, j]] - residual)
        gj = tree.g[level, j] - ratio * g
        ej = tree.e[level, j] - ratio * e
        inverse_pivot = 1 / (residual + mu)
        value = _maximize_over_multiplier(
            gg - mu - gj * gj * inverse_pivot,
            ge - gj * ej * inverse_pivot,
            ee - ej * ej * inverse_pivot,
        )
        if not value >= tree.cutoff:
            return b
    return -1


@kernel
def _evaluate_support(tree: SubsetTree) -> None:
    weights = np.empty(len(tree.support))
    error = fit_support(tree.gram, tree.linear, tree.anchor, tree.total, tree.support, weights)
    error += tree.constant
    if error < tree.cutoff:
        tree.best_error, tree.cutoff = error, error * (1 - RELATIVE_GAP) - tree.tolerance
        for a in range(len(tree.best_support)):
            tree.best_support[a] = tree.support[a]


@kernel
def explore_nodes(tree: SubsetTree, work: int, root: int) -> KernelStatus:
    """Search the subtree of the level `root` for about `work` operations."""
    k, level = len(tree.support), tree.level
    while level >= root and tree.cutoff > 0 and work > 0:
        work -= 100 + tree.candidate_count[level] ** 2
        if k - level > 2:
            if screen_candidates(tree, level):
                create_child(tree, level, tree.candidates[level, 0])
                _pop_candidate(tree, level)
                level += 1
            else:
                level -= 1
            continue
        if tree.candidate_count[level] >= 2:
            _choose_multipliers(tree, level, k - level)
        while tree.candidate_count[level] >= 2:
            partner = 0
            for _ in range(tree.candidate_count[level]):
                partner = _find_next_partner(tree, level, partner)
                if partner < 0:
                    break
                tree.support[level] = tree.feature[level, tree.candidates[level, 0]]
                tree.support[level + 1] = tree.feature[level, tree.candidates[level, partner]]
                _evaluate_support(tree)
                work -= 200 + k**3
            _pop_candidate(tree, level)
            if work < 0:
                break
        if tree.candidate_count[level] < 2:
            level -= 1
    tree.level = level
    return KernelStatus.EXHAUSTED if level < root or tree.cutoff <= 0 else KernelStatus.PAUSED
