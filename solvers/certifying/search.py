"""Batched depth-first branch and bound. A node closes only if the checker's own code agrees."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...certificates.boxes import BoxBatch, Subdomain
from ...certificates.forest_bounds import ForestBounder
from ...certificates.refutation import MAX_DEPTH, Bound, RefutationProblem
from ...errors import SolverError, TimeLimitError
from ...runtime.arrays import Floats
from ...runtime.clock import Deadline
from .forest import ForestStrategy
from .network import NetworkStrategy
from .strategy import BranchingStrategy, Step

_TIE_MARGIN = 1e-7
"""A float bound between 0 and this may be an exact tie, so it is recomputed in rationals."""


@dataclass(eq=False, slots=True)
class _ProofNode:
    steps: list[Step] = field(default_factory=list)
    children: tuple[_ProofNode, ...] = ()


@dataclass(eq=False, slots=True)
class _OpenNode:
    tree: _ProofNode
    subdomain: Subdomain
    disjuncts: list[int]
    depth: int = 0


def find_refutation(problem: RefutationProblem, deadline: Deadline) -> list[Step]:
    """Return the steps that `check_refutation` accepts, for a question without a solution."""
    root, goal = _ProofNode(), problem.question.goal
    subdomain = Subdomain.from_region(problem.question.region)
    search = _Search(problem, deadline, _OpenNode(root, subdomain, [*range(goal.n_disjuncts)]))
    with np.errstate(all="ignore"):
        while search.stack:
            deadline.raise_if_expired()
            search.expand_batch()
    steps, stack = [], [root]
    while stack:
        node = stack.pop()
        steps += node.steps
        stack += reversed(node.children)
    return steps


class _Search:
    def __init__(self, problem: RefutationProblem, deadline: Deadline, root: _OpenNode) -> None:
        self._problem, self._deadline, self._node_count = problem, deadline, 0
        self.stack = [root] if root.disjuncts else []
        self._root, self._uses_lp = root, False
        bounder = problem.bounder
        self._strategy: BranchingStrategy = (
            ForestStrategy(problem, bounder)
            if isinstance(bounder, ForestBounder)
            else NetworkStrategy(problem, bounder.network)
        )

    def expand_batch(self) -> None:
        problem, goal = self._problem, self._problem.question.goal
        if not self._uses_lp and self._strategy.needs_lp(0, self._node_count):
            # The LP branches better, so the tree that was grown without it is discarded.
            self._uses_lp, root = True, self._root
            root.tree.steps, root.tree.children = [], ()
            root.disjuncts = [*range(goal.n_disjuncts)]
            self.stack = [root]
        batch_size = 1 if self._uses_lp else problem.batch_size
        nodes, self.stack[-batch_size:] = self.stack[-batch_size:], []
        self._node_count += len(nodes)
        relaxation = problem.bounder.bind(problem.make_boxes([node.subdomain for node in nodes]))
        candidates: list[list[tuple[float, int, Floats]]] = [[] for _ in nodes]
        for disjunct in sorted({disjunct for node in nodes for disjunct in node.disjuncts}):
            self._deadline.raise_if_expired()
            bounds, row_weights = self._bound_disjunct(relaxation, disjunct)
            for index, node in enumerate(nodes):
                if disjunct not in node.disjuncts:
                    continue
                if bounds[index] < 0:
                    node.tree.steps.append(["bound", disjunct, row_weights[index].tolist()])
                else:
                    candidates[index].append((bounds[index], disjunct, row_weights[index]))
        weights = np.zeros((len(nodes), goal.weights.shape[1]))
        for row, entries in enumerate(candidates):
            if entries:
                _, disjunct, row_weights = max(entries, key=lambda entry: entry[0])
                weights[row] = row_weights @ goal.weights[goal.get_rows(disjunct)]
        splits = self._strategy.select_splits(relaxation, weights)
        for row, (node, entries, split) in enumerate(zip(nodes, candidates, splits, strict=True)):
            if entries and split is None and problem.verify_point(node.subdomain):
                node.tree.steps.append(["point"])
            elif entries:
                if problem.question.constraints is not None and (not split or node.depth % 3 == 2):
                    split = self._split_coupled_feature(relaxation.boxes, row) or split
                self._expand_node(node, entries, split)

    def _split_coupled_feature(self, boxes: BoxBatch, row: int) -> Step | None:
        """Bisect the relatively widest feature that the constraints tie to others."""
        question, box = self._problem.question, boxes.subdomains[row]
        assert question.constraints is not None
        features = np.setdiff1d(question.constraints.coupled_features, question.derived_features)
        spans = (question.region.high - question.region.low)[features]
        widths = np.nan_to_num((box.high - box.low)[features] / spans).clip(0)
        widths += (box.missing & (box.low <= box.high))[features]
        if not widths.any():
            return None
        feature = int(features[widths.argmax()])
        low, high, anchor = box.low[feature], box.high[feature], question.anchor[feature]
        threshold = min(low / 2 + high / 2, np.nextafter(high, -np.inf))
        if question.budget is not None and low <= anchor <= high:
            threshold = np.nextafter(anchor, -np.inf) if low < anchor else anchor
        return ["split", feature, float(high if box.missing[feature] else threshold)]

    def _bound_disjunct(self, relaxation: Any, disjunct: int) -> tuple[Floats, Floats]:
        """Return the least bound from each row alone or from a combination, with its weights."""
        rows, batch = self._problem.question.goal.get_rows(disjunct), relaxation.boxes.is_empty
        options = np.tile(np.eye(rows.stop - rows.start), (len(batch), 1, 1))
        bounds = self._problem.bound_margins(relaxation, rows, options)
        if options.shape[1] != 1:
            combination = self._strategy.combine_rows(relaxation, bounds)[:, None]
            options = np.concatenate([options, combination], axis=1)
            bounds = np.hstack([bounds, self._problem.bound_margins(relaxation, rows, combination)])
        bounds[np.isnan(bounds)] = np.inf
        # A bound scales with its weights, and those of each option sum to about 1.
        return bounds.min(axis=1), options[np.arange(len(batch)), bounds.argmin(axis=1)]

    def _expand_node(
        self, node: _OpenNode, entries: list[tuple[float, int, Floats]], split: Step | None
    ) -> None:
        problem, steps = self._problem, node.tree.steps
        open_disjuncts: list[int] = []
        lp_split = None
        for value, disjunct, row_weights in entries:
            bound = Bound(node.subdomain, disjunct, row_weights, np.zeros(0, np.int64), np.zeros(0))
            if (value < _TIE_MARGIN or split is None) and problem.verify_exactly(bound):
                steps.append(["exact", disjunct, row_weights.tolist()])
                continue
            if not open_disjuncts and self._strategy.needs_lp(node.depth, self._node_count):
                proposal = self._strategy.solve_lp(node.subdomain, disjunct, self._deadline)
                if proposal.bound and (step := self._certify_bound(proposal.bound, proposal.split)):
                    steps.append(step)
                    continue
                lp_split = proposal.split
            open_disjuncts.append(disjunct)
        if open_disjuncts:
            self._branch_node(node, lp_split or split, open_disjuncts)

    def _certify_bound(self, bound: Bound, split: Step | None) -> Step | None:
        """Return the step for an LP bound, with few digits if the bound survives the rounding."""
        for digits in (5, 17):
            weights, multipliers = (
                [float(f"{value:.{digits}g}") for value in array.tolist()]
                for array in (bound.row_weights, bound.multipliers)
            )
            rounded = bound._replace(
                row_weights=np.array(weights), multipliers=np.array(multipliers)
            )
            arguments = [bound.disjunct, weights, bound.indices.tolist(), multipliers]
            if self._problem.verify_bounds([rounded])[0]:
                return ["bound", *arguments]
            if split is None and self._problem.verify_exactly(rounded):
                return ["exact", *arguments]
        return None

    def _branch_node(self, node: _OpenNode, split: Step | None, disjuncts: list[int]) -> None:
        if split is None:
            raise SolverError("no certificate exists: the claim has a counterexample or a tie")
        if node.depth >= MAX_DEPTH - 2:
            raise TimeLimitError(f"the certificate's tree would be deeper than {MAX_DEPTH}")
        if split[0] == "relu":
            subdomains = list(node.subdomain.split_neuron(split[1]))
        else:
            subdomains = self._problem.split_feature(node.subdomain, *split[1:])
        node.tree.steps.append(split)
        node.tree.children = _ProofNode(), _ProofNode()
        for tree, subdomain in zip(node.tree.children, subdomains, strict=True):
            self.stack.append(_OpenNode(tree, subdomain, disjuncts, node.depth + 1))
