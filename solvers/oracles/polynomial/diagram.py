"""Polynomial algorithms for one diagram or tree. A minimum change is a shortest path (Dijkstra)."""

from collections.abc import Sequence
from heapq import heappop, heappush

import numpy as np

from ....models.exact import ROUNDOFF
from ....models.features import Point
from ....models.forest import Forest
from ....models.goal import Goal
from ....models.question import Question
from ....runtime.arrays import Ints, as_int_sequence
from ....runtime.clock import Deadline
from ...contract import Outcome, Proof, ReasonOutcome, Stop
from ...oracle import Oracle

_STEPS_PER_CLOCK_READ = 1 << 14
_WORD_BITS = 62
_MAX_ENUMERATION_WORK = 400_000


class ShortestPathOracle(Oracle):
    """Arc `2 * u + side` leaves node `u`. A set of one feature's cells is an integer bitset."""

    name, proof = "direct", Proof.EXACT
    has_minimal_witnesses = True

    def __init__(self, forest: Forest) -> None:
        self._forest, self._root = forest, int(forest.roots[0])
        self._feature, self._head = (
            as_int_sequence(forest.feature),
            as_int_sequence(forest.children),
        )
        self._arc_cells = _compute_arc_cells(forest)
        self._leaf_cache: tuple[Goal | None, list[bool | None]] = None, []

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        return self.cheapest(question, deadline)

    def cheapest(self, question: Question, deadline: Deadline) -> Outcome:
        feature, head, arc_cells = self._feature, self._head, self._arc_cells
        region_cells, anchor_cells = self._get_cell_bitsets(question)
        costs = None if question.costs is None else question.costs.tolist()
        budget = np.inf if question.budget is None else question.budget
        leaf_accepts = self._classify_leaves(question.goal)
        incoming_arc: dict[int, int] = {}
        frontier, cost = [(self._root, -1)], 0
        heap: list[tuple[int, int, int]] = []
        while frontier or heap:
            if not frontier:
                cost, node, arc = heappop(heap)
                frontier.append((node, arc))
            node, arc = frontier.pop()
            if node in incoming_arc:
                continue
            incoming_arc[node] = arc
            if not len(incoming_arc) % _STEPS_PER_CLOCK_READ and deadline.expired:
                return Outcome(Stop.LIMIT, None, cost)
            if node < 0:
                if leaf_accepts[~node] is not False:
                    point = self._build_witness(
                        question, node, incoming_arc, region_cells, anchor_cells
                    )
                    leaf_accepts[~node] = leaf_accepts[~node] or question.goal.accepts(point)
                    if leaf_accepts[~node]:
                        return Outcome(Stop.SOLVED, point, cost)
                continue
            split_feature = feature[node]
            anchor_cell = (arc_cells[2 * node] | arc_cells[2 * node + 1]) & anchor_cells[
                split_feature
            ]
            for arc in (2 * node, 2 * node + 1):
                if not arc_cells[arc] & region_cells[split_feature]:
                    continue
                if not anchor_cell or arc_cells[arc] & anchor_cell:
                    frontier.append((head[arc], arc))
                elif (total := cost + (costs[split_feature] if costs else 1)) <= budget:
                    heappush(heap, (total, head[arc], arc))
        return Outcome(Stop.INFEASIBLE)

    def blockers(
        self, question: Question, deadline: Deadline, *, fewest: bool
    ) -> ReasonOutcome | None:
        """Deletion algorithm with incremental reachability: each step visits only new nodes."""
        leaf_accepts = self._classify_leaves(question.goal)
        if fewest or not self._forest.is_read_once or None in leaf_accepts:
            return None
        feature, head, arc_cells = self._feature, self._head, self._arc_cells
        region_cells, anchor_cells = self._get_cell_bitsets(question)
        open_cells = anchor_cells.copy()
        reached: set[int] = set()
        # A read-once diagram does not test a feature again, so this set only grows.
        reaches_goal = {~leaf for leaf, is_accepted in enumerate(leaf_accepts) if is_accepted}
        nodes_by_feature: dict[int, list[int]] = {}

        def explore(starts: list[int]) -> bool:
            parent: dict[int, int | None] = {}
            stack: list[tuple[int, int | None]] = [(node, None) for node in starts]
            while stack:
                node, parent_node = stack.pop()
                if node in reaches_goal:
                    while parent_node is not None:
                        reaches_goal.add(parent_node)
                        parent_node = parent[parent_node]
                    return False
                if node >= 0 and node not in reached and node not in parent:
                    parent[node] = parent_node
                    arcs = (2 * node, 2 * node + 1)
                    stack += [
                        (head[a], node) for a in arcs if arc_cells[a] & open_cells[feature[node]]
                    ]
            reached.update(parent)
            for node in parent:
                nodes_by_feature.setdefault(feature[node], []).append(node)
            return True

        if not explore([self._root]):
            return None
        fixed = question.region.free_mask.copy()
        for split_feature in np.flatnonzero(fixed).tolist():
            if nodes := nodes_by_feature.get(split_feature):
                if deadline.expired:
                    return ReasonOutcome(Stop.LIMIT, fixed)
                arcs = [arc for node in nodes for arc in (2 * node, 2 * node + 1)]
                if not explore(
                    [head[arc] for arc in arcs if arc_cells[arc] & region_cells[split_feature]]
                ):
                    continue
            open_cells[split_feature], fixed[split_feature] = region_cells[split_feature], False
        return ReasonOutcome(Stop.SOLVED, fixed)

    def enumerate_changes(self, question: Question) -> list[set[int]] | None:
        """Return the changed features of each path to the goal, or `None` if too many."""
        forest, leaf_accepts = self._forest, self._classify_leaves(question.goal)
        shared = forest.shares_nodes and not forest.is_read_once
        if shared or None in leaf_accepts or question.budget is not None:
            return None
        region_cells, anchor_cells = self._get_cell_bitsets(question)
        changes, work = [], 0
        stack: list[tuple[int, tuple[int, ...]]] = [(self._root, ())]
        while stack:
            node, changed_features = stack.pop()
            if (work := work + 1 + len(changed_features)) > _MAX_ENUMERATION_WORK:
                return None
            if node < 0:
                changes += [set(changed_features)] if leaf_accepts[~node] else []
                continue
            split_feature = self._feature[node]
            for arc in (2 * node, 2 * node + 1):
                if (arc_cells := self._arc_cells[arc]) & region_cells[split_feature]:
                    stays = arc_cells & anchor_cells[split_feature]
                    stack.append(
                        (
                            self._head[arc],
                            changed_features if stays else (*changed_features, split_feature),
                        )
                    )
        return changes

    def _get_cell_bitsets(self, question: Question) -> tuple[list[int], list[int]]:
        """Return, per feature, the cells in the region and the anchor's cell."""
        cells = self._forest.cells
        feasible_cell_mask, anchor_cells = (
            cells.clip(question.region)[0],
            cells.locate(question.anchor),
        )
        if not len(cells):
            return [], []
        bit_index = np.arange(len(cells)) - cells.start[cells.feature]
        bits = 1 << (bit_index if bit_index.max() < _WORD_BITS else bit_index.astype(object))
        return np.add.reduceat(bits * feasible_cell_mask, cells.start[:-1]).tolist(), bits[
            anchor_cells
        ].tolist()

    def _classify_leaves(self, goal: Goal) -> list[bool | None]:
        """Return whether each leaf meets the goal, or `None` where `goal.accepts` must decide."""
        if self._leaf_cache[0] is not goal:
            values, base = self._forest.leaf_values, self._forest.base
            size = (abs(values) + abs(base)) @ abs(goal.weights).T + abs(goal.offsets)
            error_bound = (
                goal.rounding_tolerance + size.max(axis=1, initial=0) * (len(base) + 3) * ROUNDOFF
            )
            margin = goal.compute_margins(values + base)
            known = np.where(abs(margin) > error_bound, margin > 0, None)  # type: ignore[call-overload]
            self._leaf_cache = goal, known.tolist()
        return self._leaf_cache[1]

    def _build_witness(
        self,
        question: Question,
        leaf: int,
        incoming_arc: dict[int, int],
        region_cells: list[int],
        anchor_cells: list[int],
    ) -> Point:
        """Return the point nearest to the anchor that follows the path to a leaf."""
        cells, region, point = self._forest.cells, question.region, question.anchor.copy()
        needed: dict[int, int] = {}
        arc = incoming_arc[leaf]
        while arc >= 0:  # upward, so a feature's first arc is its tightest
            needed.setdefault(self._feature[arc // 2], self._arc_cells[arc])
            arc = incoming_arc[arc // 2]
        for feature, arc_cells in needed.items():
            if arc_cells & anchor_cells[feature]:
                continue
            choices = arc_cells & region_cells[feature]
            below, parent_node = (
                choices & (anchor_cells[feature] - 1),
                choices & -anchor_cells[feature],
            )
            values = []
            for nearest in filter(None, (below, parent_node & -parent_node)):
                cell = cells.start[feature] + nearest.bit_length() - 1
                low = max(cells.low[cell], region.low[feature])
                high = min(cells.high[cell], region.high[feature])
                values.append(high if nearest == below else low)
            point[feature] = min(values, key=lambda v: (v != v, abs(v - point[feature])))
        return point


def _compute_arc_cells(forest: Forest) -> Sequence[int]:
    """Return, per arc, the tested feature's cells that pass it and every arc above it."""
    edge_features = np.repeat(forest.feature, np.diff(forest.edge_start))
    bit_indices = forest.edges - forest.cells.start[edge_features]
    if bit_indices.max(initial=0) >= _WORD_BITS:
        bit_indices = bit_indices.astype(object)
    flips: Ints = np.bitwise_xor.accumulate(np.insert(-1 << bit_indices, 0, 0))[forest.edge_start]
    right = flips[:-1] ^ flips[1:]
    node_cells = np.column_stack([~right, right])
    if forest.is_read_once or forest.shares_nodes:
        return as_int_sequence(node_cells)
    arc_cells: list[int] = node_cells.ravel().tolist()
    feature, head = forest.feature.tolist(), forest.children.ravel().tolist()
    entering = [-1] * forest.cells.n_features
    stack = [(root, feature[root], -1) for root in forest.roots.tolist() if root >= 0]
    while stack:  # an entry sets one feature's cells, and then visits a node unless it is negative
        node, narrowed, cells = stack.pop()
        entering[narrowed] = cells
        if node >= 0:
            split_feature = feature[node]
            stack.append((-1, split_feature, entering[split_feature]))
            for arc in (2 * node, 2 * node + 1):
                arc_cells[arc] &= entering[split_feature]
                stack.append((head[arc], split_feature, arc_cells[arc]))
    return arc_cells
