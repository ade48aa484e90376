"""A model counter program with the competition's output, by enumeration with PySAT."""

import sys

from pysat.formula import CNF
from pysat.solvers import Solver

formula = CNF(from_file=sys.argv[-1])
shown = [int(v) for c in formula.comments if c.startswith("c p show") for v in c.split()[3:-1]]
count = 0
with Solver(bootstrap_with=[[formula.nv + 99], *formula.clauses]) as solver:
    free = [v for v in shown if not any(v in map(abs, clause) for clause in formula.clauses)]
    while solver.solve():
        count += 2 ** len(free)
        model = solver.get_model()
        solver.add_clause([-formula.nv - 99, *(-model[v - 1] for v in shown if v not in free)])
print("s SATISFIABLE" if count else "s UNSATISFIABLE")
print(f"c s type pmc\nc s exact arb int {count}")
