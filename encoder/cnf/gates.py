"""The Tseitin encoding of Boolean gates, in both directions so that counts are preserved."""

from collections.abc import Iterable

from ...errors import UnsupportedError
from ...runtime.clock import Deadline
from .formula import Cnf, LinearConstraint

TRUE = 1 << 62
FALSE = -TRUE
"""The constant literals. They never reach a clause."""

MAX_CLAUSES = 4_000_000


class ClauseLimitError(UnsupportedError):
    """The formula would exceed `MAX_CLAUSES`."""


class GateBuilder:
    """Builds a formula with structural hashing. A gate is emitted only once a clause uses it."""

    def __init__(self, deadline: Deadline) -> None:
        self.cnf, self.deadline = Cnf(), deadline
        self.linear_constraints: list[LinearConstraint] = []
        self._taken_count = 0
        self._gates: dict[tuple[int, ...], int] = {}
        self._gate_inputs: dict[int, tuple[int, ...]] = {}
        self._pending_gates: set[int] = set()

    @property
    def clause_count(self) -> int:
        return self._taken_count + len(self.cnf.clauses)

    def take_clauses(self) -> list[list[int]]:
        """Remove and return the clauses written since the last call."""
        clauses, self.cnf.clauses = self.cnf.clauses, []
        self._taken_count += len(clauses)
        return clauses

    def new_variable(self) -> int:
        if not self.cnf.n_variables % 512:
            self.check_limits()
        return self.cnf.new_variable()

    def make_and(self, literals: Iterable[int]) -> int:
        distinct = set(literals)
        distinct.discard(TRUE)
        if FALSE in distinct or any(-literal in distinct for literal in distinct):
            return FALSE
        if len(distinct) < 2:
            return distinct.pop() if distinct else TRUE
        inputs = tuple(sorted(distinct))
        if (gate := self._gates.get(inputs)) is None:
            gate = self._gates[inputs] = self.new_variable()
            self._gate_inputs[gate] = inputs
            self._pending_gates.add(gate)
        return gate

    def make_or(self, literals: Iterable[int]) -> int:
        return -self.make_and([-literal for literal in literals])

    def make_full_adder(self, a: int, b: int, c: int) -> tuple[int, int]:
        """Return the low and the high bit of the sum of three bits."""
        low, high = self.new_variable(), self.new_variable()
        na, nb, nc, nl, nh = -a, -b, -c, -low, -high
        clauses = [
            [a, b, c, nl], [a, nb, nc, nl], [na, b, nc, nl], [na, nb, c, nl],
            [na, nb, nc, low], [na, b, c, low], [a, nb, c, low], [a, b, nc, low],
            [a, b, nh], [a, c, nh], [b, c, nh], [na, nb, high], [na, nc, high], [nb, nc, high],
        ]  # fmt: skip
        if TRUE in (a, b, c, na, nb, nc):
            for clause in clauses:
                self.add_clause(clause)
        else:
            self.emit_definitions((a, b, c))
            self.cnf.clauses += clauses
        return low, high

    def add_clause(self, literals: Iterable[int]) -> None:
        if len(self.cnf.clauses) % 4096 == 4095:
            self.check_limits()
        clause = [literal for literal in literals if literal != FALSE]
        if TRUE in clause:
            return
        if not clause:  # not every solver takes an empty clause
            clause = [self.new_variable()]
            self.cnf.clauses.append([-clause[0]])
        self.emit_definitions(clause)
        self.cnf.clauses.append(clause)

    def add_linear_constraint(self, constraint: LinearConstraint) -> None:
        """Add a native pseudo-Boolean constraint. Each term counts towards `MAX_CLAUSES`."""
        self.emit_definitions(literal for literal, _ in constraint.terms)
        self.linear_constraints.append(constraint)
        self._taken_count += len(constraint.terms)
        self.check_limits()

    def assert_literal(self, literal: int, unless: int = FALSE) -> None:
        """Require `literal or unless`. An AND of ORs is emitted directly as its clauses."""
        stack, seen = [literal], {literal}
        while stack:
            inputs = self._gate_inputs.get(abs(required := stack.pop()))
            if inputs is None:
                self.add_clause([required, unless])
            elif required < 0:
                self.add_clause([*(-operand for operand in inputs), unless])
            else:
                stack += [operand for operand in reversed(inputs) if operand not in seen]
                seen.update(inputs)

    def emit_definitions(self, literals: Iterable[int]) -> None:
        """Emit the clauses of all gates on which `literals` depend."""
        pending_gates, clauses = self._pending_gates, self.cnf.clauses
        stack = list(literals)
        while stack:
            if (gate := abs(stack.pop())) in pending_gates:
                pending_gates.remove(gate)
                inputs = self._gate_inputs[gate]
                clauses += [[-gate, operand] for operand in inputs]
                clauses.append([gate, *(-operand for operand in inputs)])
                stack += inputs
                if not len(pending_gates) % 512:
                    self.check_limits()

    def check_limits(self, adder_count: int = 0) -> None:
        """Raise at the deadline, or if `adder_count` more adders would exceed `MAX_CLAUSES`."""
        self.deadline.raise_if_expired()
        if self.clause_count + 3 * len(self._pending_gates) + 14 * adder_count > MAX_CLAUSES:
            raise ClauseLimitError(
                f"the CNF would have more than {MAX_CLAUSES:,} clauses, which is the limit; "
                "use the solver auto or search"
            )
