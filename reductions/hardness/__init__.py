"""Reductions from classic hard problems to queries on models, each with a decoder.

Vertices and elements count from 0, and literals are DIMACS integers.
"""

from . import planted
from .circuits import Circuit, cnf_network, dnf_network
from .covers import dominating_set, hitting_set, majority_circuit, vertex_cover
from .dimacs import read_cnf, read_graph
from .formulas import count_models, shortest_implicant_core, tautology, unsatisfiable
from .knapsack import Knapsack, as_knapsack, count_knapsack
from .problem import Problem

__all__ = [
    "Circuit", "Knapsack", "Problem", "as_knapsack", "cnf_network", "count_knapsack",
    "count_models", "dnf_network", "dominating_set", "hitting_set", "majority_circuit", "planted",
    "read_cnf", "read_graph", "shortest_implicant_core", "tautology", "unsatisfiable",
    "vertex_cover",
]  # fmt: skip
