"""The oracle over the batched searches."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ....bounds.batched.device_graph import DeviceGraph
from ....bounds.batched.reduction import MAX_GENERATORS
from ....bounds.batched.specialization import Specialization
from ....errors import TimeLimitError
from ....models.features import Point
from ....models.graph.builder import GraphBuilder, SymbolicTensor
from ....models.graph.graph import Graph
from ....models.graph.network import GraphNetwork
from ....models.graph.nonlinearities import Relu
from ....models.network import Network
from ....models.question import Question
from ....runtime.clock import Deadline
from ....runtime.tensors import Backend
from ...contract import Outcome, Proof, ReasonOutcome, Stop
from ...oracle import Oracle
from .boxes import mark_wide
from .deletion import DeletionSearch
from .input_search import InputSearch
from .portfolio import Portfolio, report_stack
from .sparse_attack import find_sparse_solution

_MIN_JOINT_QUESTIONS = 8
_MIN_DELETION_FEATURES = 32
_GUESS_SECONDS = 0.7
_JOINT_TIME_FRACTION = 0.75


class BatchedOracle(Oracle):
    """`device` is `"cpu"`, `"cuda"`, `"cuda:N"` or a `Backend`."""

    name, proof = "search", Proof.EXACT

    def __init__(self, core: GraphNetwork | Network, device: str | Backend = "cpu") -> None:
        self.core = core
        self._backend = device if isinstance(device, Backend) else Backend.from_device(device)
        with self._backend.guard_computation():
            if isinstance(core, Network):
                self._graph = DeviceGraph(_convert_layers(core), self._backend)
            else:
                self._graph = DeviceGraph(core.graph, self._backend, core.roundoff)

    def find(self, question: Question, deadline: Deadline) -> Outcome:
        with self._backend.guard_computation():
            return Portfolio(self._graph, self.core, question, deadline).solve()

    def find_any(self, questions: Sequence[Question], deadline: Deadline) -> tuple[int, Outcome]:
        """Return a solution of any question with that question's index, which is otherwise -1.

        The outcome is `INFEASIBLE` if all are. Many questions with few free inputs and the same
        goal weights are bounded together.
        """
        groups: dict[tuple[bytes, ...], list[int]] = defaultdict(list)
        remaining = []
        for index, question in enumerate(questions):
            goal, free_mask = question.goal, mark_wide(question.region.low, question.region.high)
            if goal.n_disjuncts and question.budget is None and free_mask.sum() <= MAX_GENERATORS:
                groups[goal.weights.tobytes(), goal.start.tobytes(), free_mask.tobytes()].append(
                    index
                )
            else:
                remaining.append(index)
        with self._backend.guard_computation():
            for group in groups.values():
                if len(questions) >= _MIN_JOINT_QUESTIONS and not deadline.expired:
                    limit = deadline.limit_to(_JOINT_TIME_FRACTION * deadline.remaining_seconds)
                    with suppress(TimeLimitError):
                        search = self._search_jointly(
                            [questions[i] for i in group], limit, deadline
                        )
                        if search.witness is not None:
                            return group[search.witness[0]], Outcome(Stop.SOLVED, search.witness[1])
                        group = [group[index] for index in search.get_open_questions()]
                remaining.extend(group)
            return self._find_sequentially(questions, remaining, deadline)

    def guess(self, question: Question) -> Point | None:
        if not (self.core.has_identity_encoding and question.goal.n_disjuncts):
            return None
        with self._backend.guard_computation():
            return find_sparse_solution(self._graph, question, Deadline(_GUESS_SECONDS))

    def blockers(
        self, question: Question, deadline: Deadline, *, fewest: bool
    ) -> ReasonOutcome | None:
        is_numeric = self.core.has_identity_encoding and question.budget is None
        is_large = question.region.free_mask.sum() > _MIN_DELETION_FEATURES
        if fewest or not (is_numeric and is_large and question.goal.n_disjuncts):
            return None
        with self._backend.guard_computation():
            return DeletionSearch(self._graph, question, self.find, deadline).run()

    def _search_jointly(
        self, questions: list[Question], limit: Deadline, deadline: Deadline
    ) -> InputSearch:
        specialization = None
        if self.core.has_identity_encoding:
            boxes = np.stack([(q.region.low, q.region.high) for q in questions], 2)
            free_mask = mark_wide(questions[0].region.low, questions[0].region.high)
            specialization = Specialization.from_graph(self._graph, free_mask, boxes, limit)
        search = InputSearch(self._graph, self.core, questions, specialization)
        with suppress(TimeLimitError):
            while not search.is_finished:
                search.expand_batch(limit)
                report_stack(search, deadline)
        return search

    def _find_sequentially(
        self, questions: Sequence[Question], indices: list[int], deadline: Deadline
    ) -> tuple[int, Outcome]:
        """Give each question an equal share of the time, and then retry the undecided ones."""
        for is_retry in (False, True):
            undecided = []
            for done_count, index in enumerate(indices):
                if deadline.expired:
                    return -1, Outcome(Stop.LIMIT)
                time_fraction = 1 if is_retry else 1 / (len(indices) - done_count)
                outcome = self.find(
                    questions[index], deadline.limit_to(time_fraction * deadline.remaining_seconds)
                )
                if outcome.point is not None:
                    return index, outcome
                if outcome.stop is Stop.LIMIT:
                    undecided.append(index)
            if len(indices) == 1 and undecided:
                break
            indices = undecided
        return -1, Outcome(Stop.LIMIT if undecided else Stop.INFEASIBLE)


def _convert_layers(network: Network) -> Graph:
    builder = GraphBuilder(network.n_columns)
    ids = builder.inputs.ids
    for layer in network.layers:
        ids = builder.add_dense(ids[None], layer.weights, layer.bias).ids[0]
        if layer.relu_mask.any():
            relu_outputs = builder.add_nonlinearity(Relu(), SymbolicTensor(ids[layer.relu_mask]))
            ids[layer.relu_mask] = relu_outputs.ids
    return builder.build(SymbolicTensor(ids))
