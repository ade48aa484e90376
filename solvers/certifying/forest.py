"""Splitting at the cuts of a forest, with multipliers from the flow LP once the tree grows."""

from typing import Any

import numpy as np
from scipy.sparse import coo_array

from ...certificates.boxes import BoxBatch, Subdomain
from ...certificates.forest_bounds import ForestBounder, ForestRelaxation
from ...certificates.refutation import Bound, RefutationProblem
from ...runtime.arrays import Bools, Floats
from ...runtime.clock import Deadline
from .linear_program import LinearProgram
from .strategy import BranchingStrategy, LpProposal, Step

_NODES_BEFORE_LP = 300


class ForestStrategy(BranchingStrategy):
    def __init__(self, problem: RefutationProblem, bounder: ForestBounder) -> None:
        super().__init__(problem)
        self._bounder = bounder
        self._programs: dict[int, _FlowProgram] = {}

    def needs_lp(self, depth: int, node_count: int) -> bool:
        return node_count > _NODES_BEFORE_LP and len(self._bounder.roots) > 1

    def select_splits(self, relaxation: ForestRelaxation, weights: Floats) -> list[Step | None]:
        """Split at the cut whose nodes separate the best leaves from the others by the most."""
        bounder = self._bounder
        relaxation.bound_scores(weights[:, None], abs(weights)[:, None])
        best = np.full(relaxation.is_reachable.shape, -np.inf)
        best[bounder.leaf_vertices] = relaxation.leaf_margins[:, 0].T
        for branches in reversed(bounder.levels):
            sides = np.where(relaxation.is_open[branches], best[bounder.heads[branches]], -np.inf)
            best[branches[: len(branches) // 2] >> 1] = np.maximum(*np.split(sides, 2))
        values = np.where(relaxation.is_open, best[bounder.heads], -np.inf)
        is_optimal = np.zeros(best.shape, bool)
        is_optimal[bounder.roots] = True
        for branches in bounder.levels:
            nodes = branches >> 1
            is_optimal[bounder.heads[branches]] = is_optimal[nodes] & (
                values[branches] == best[nodes]
            )
        gaps, node_count = abs(values[::2] - values[1::2]), len(values) // 2
        is_undecided = np.isfinite(gaps) & relaxation.is_reachable[:node_count]
        scores = np.where(is_undecided, gaps * is_optimal[:node_count] + 1e-12, 0)
        return [self._select_cut(relaxation.boxes, row, s) for row, s in enumerate(scores.T)]

    def _select_cut(
        self, boxes: BoxBatch, row: int, node_scores: Floats, cut_factors: Any = 1.0
    ) -> Step | None:
        bounder, cells = self._bounder, boxes.cells
        scores = np.bincount(bounder.forest.edges, node_scores[bounder.cut_nodes], len(cells) + 1)
        scores = scores[:-1] * np.logical_and(*_find_live_sides(boxes, row)) * cut_factors
        if not scores.any():
            return None
        feature = int(np.add.reduceat(scores, cells.start[:-1]).argmax())
        first, end = cells.start[feature : feature + 2]
        totals = np.cumsum(scores[first:end])
        cut = first + int(np.searchsorted(totals, totals[-1] / 2))
        threshold = min(cells.high[cut - 1], boxes.subdomains[row].high[feature])
        return ["split", feature, float(threshold)]

    def solve_lp(self, subdomain: Subdomain, disjunct: int, deadline: Deadline) -> LpProposal:
        if disjunct not in self._programs:
            self._programs[disjunct] = _FlowProgram(self.problem, self._bounder, disjunct)
        program, boxes = self._programs[disjunct], self.problem.make_boxes([subdomain])
        program.restrict_to_box(self._bounder.bind(boxes))
        if (solution := program.lp.solve(deadline)) is None:
            return LpProposal()
        multipliers, row_weights = np.split(solution.duals, program.dual_splits)[:2]
        is_used = multipliers > 1e-9
        indices, multipliers = program.linked_branches[is_used], multipliers[is_used]
        bound = Bound(subdomain, disjunct, np.maximum(row_weights, 0), indices, multipliers)
        if solution.values is None:
            return LpProposal(bound)
        masses = solution.values[: len(boxes.cells)]
        node_scores = np.bincount(indices >> 1, multipliers, len(self._bounder.forest.feature))
        fractions = np.where(np.minimum(masses, 1 - masses) > 1e-7, masses * (1 - masses), 0)
        return LpProposal(bound, self._select_cut(boxes, 0, node_scores + 1e-9, fractions))


class _FlowProgram:
    """A unit flow per tree, limited on each branch by the mass of the cells that take it.

    The variables are P(cell index >= c) for each cell c, a constant 0, the flows and the objective.
    """

    def __init__(self, problem: RefutationProblem, bounder: ForestBounder, disjunct: int) -> None:
        forest, question, goal = bounder.forest, problem.question, problem.question.goal
        cells, cell_count = forest.cells, len(forest.cells)
        root = bounder.bind(problem.make_boxes([Subdomain.from_region(question.region)]))
        self._bounder = bounder
        is_usable = self._find_usable_branches(root)
        self._branches = branches = np.flatnonzero(is_usable)
        flow_columns = cell_count + np.cumsum(is_usable)
        column_count = cell_count + len(branches) + 2
        self.linked_branches = linked = branches[root.is_open[branches ^ 1, 0]]
        blocks: list[tuple[Any, ...]] = []
        row_bounds: list[tuple[Any, Any]] = []

        def add_rows(count: int, low: Any, high: Any, *entries: tuple[Any, Any, Any]) -> None:
            offset = sum(len(bounds[0]) for bounds in row_bounds)
            for rows, columns, values in entries:
                blocks.append(
                    tuple(a.ravel() for a in np.broadcast_arrays(offset + rows, columns, values))
                )
            row_bounds.append((np.broadcast_to(low, count), np.broadcast_to(high, count)))

        link_rows = np.full(len(is_usable), -1)
        link_rows[linked] = np.arange(len(linked))
        is_inside = forest.edges < cells.start[forest.feature[bounder.cut_nodes] + 1]
        mass_entries = []
        for side in (0, 1):
            rows = link_rows[2 * bounder.cut_nodes + side]
            used = (rows >= 0) & is_inside
            signs = bounder.cut_signs[used] * (2 * side - 1)
            mass_entries.append((rows[used], forest.edges[used], signs))
        flow_entries = np.arange(len(linked)), flow_columns[linked], -1.0
        add_rows(len(linked), (linked & 1) - 1.0, np.inf, flow_entries, *mass_entries)

        goal_rows = goal.get_rows(disjunct)
        gains = np.zeros((bounder.vertex_count, goal_rows.stop - goal_rows.start))
        gains[bounder.leaf_vertices] = bounder.leaf_values @ goal.weights[goal_rows].T
        constants = goal.weights[goal_rows] @ forest.base + goal.tie_free_offsets[goal_rows]
        rows, heads = np.arange(len(constants)), bounder.heads[branches]
        add_rows(
            *(len(rows), -constants - gains[bounder.roots].sum(axis=0), np.inf),
            (rows, flow_columns[branches, None], gains[heads]),
            (rows, column_count - 1, -1.0),
        )
        self.dual_splits = np.cumsum([len(linked), len(rows)])

        is_inner = heads < len(forest.feature)
        nodes = np.union1d(branches >> 1, heads[is_inner])
        supply = np.isin(nodes, bounder.roots) * 1.0
        add_rows(
            *(len(nodes), supply, supply),
            (np.searchsorted(nodes, branches >> 1), flow_columns[branches], 1.0),
            (np.searchsorted(nodes, heads[is_inner]), flow_columns[branches[is_inner]], -1.0),
        )

        # The mass of cell c is variable c less its successor, which is the constant 0 at the end.
        successors = np.arange(1, cell_count + 1)
        successors[cells.start[1:] - 1] = cell_count
        live = np.flatnonzero(
            root.boxes.is_live[0] | np.logical_and(*_find_live_sides(root.boxes, 0))
        )
        rows = np.arange(len(live))
        add_rows(len(live), 0.0, np.inf, (rows, live, 1.0), (rows, successors[live], -1.0))
        if (costs := root.boxes.pending_costs) is not None:
            scale, anchors = max(float(root.boxes.remaining_budget[0]), 1.0), bounder.anchor_cells
            minimum = (costs.sum() - root.boxes.remaining_budget[0]) / scale
            entries = (0, anchors, costs[0] / scale), (0, successors[anchors], -costs[0] / scale)
            add_rows(1, minimum, np.inf, *entries)

        rows, columns, values = map(np.concatenate, zip(*blocks, strict=True))
        row_low, row_high = map(np.concatenate, zip(*row_bounds, strict=True))
        matrix = coo_array((values, (rows, columns)), shape=(len(row_low), column_count))
        bounds = np.full(column_count, -np.inf), np.full(column_count, np.inf)
        self.lp = LinearProgram(matrix, (row_low, row_high), bounds)

    def _find_usable_branches(self, relaxation: ForestRelaxation) -> Bools:
        is_reachable, heads = relaxation.is_reachable[:, 0], self._bounder.heads
        is_usable: Bools = relaxation.is_open[:, 0] & is_reachable[heads]
        is_usable &= is_reachable[np.arange(len(heads)) >> 1]
        return is_usable

    def restrict_to_box(self, relaxation: ForestRelaxation) -> None:
        has_live_below, has_live_above = _find_live_sides(relaxation.boxes, 0)
        is_usable = self._find_usable_branches(relaxation)[self._branches]
        low = np.r_[~has_live_below, np.zeros(len(is_usable) + 1)]
        self.lp.set_bounds(low, np.r_[has_live_above, 0.0, is_usable])


def _find_live_sides(boxes: BoxBatch, row: int) -> tuple[Bools, Bools]:
    """Return whether each cell's feature has a live cell before it, and one from it on."""
    cells, counts = boxes.cells, np.r_[0, np.cumsum(boxes.is_live[row])]
    first, end = counts[cells.start[cells.feature]], counts[cells.start[cells.feature + 1]]
    return counts[:-1] > first, counts[:-1] < end
