"""Debug mode compiles with plain `numba.njit`. Running this file prints its results as JSON."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers.mixed_networks import make_random_question
from helpers.random_forests import enumerate_points, make_random_classifier

from sufficit.models.question import Question
from sufficit.runtime.arrays import Floats
from sufficit.runtime.clock import Deadline
from sufficit.runtime.jit.cache import kernel
from sufficit.runtime.jit.pointer import offset_pointer
from sufficit.runtime.jit.simd import allocate_aligned, as_simd, load_masked, reduce_sum
from sufficit.runtime.jit.struct import FloatVector, Struct
from sufficit.solvers.branch_and_bound.forest.oracle import ForestSearch
from sufficit.solvers.branch_and_bound.input_splitting.search import InputSplittingSearch


class Arrays(Struct):
    pointer: Floats
    vector: FloatVector


@kernel
def read_element(arrays, method, index):
    if method == 0:
        return offset_pointer(arrays.pointer, 4)[index - 4]
    if method == 1:
        return reduce_sum(as_simd(arrays.pointer)[index // 8])
    if method == 2:
        return reduce_sum(load_masked(arrays.vector, index, index + 1))
    return arrays.vector[index]


def is_access_rejected(method, index):
    try:
        read_element(Arrays(pointer=allocate_aligned(16), vector=np.zeros(16)), method, index)
    except IndexError:
        return True
    return False


def solve_questions():
    stops = []
    for seed in range(40):
        network, question, _ = make_random_question(seed, real=seed % 2)
        search = InputSplittingSearch(network)
        search.start(question)
        stops.append(search.advance(Deadline(60)).stop.name)
        classifier = make_random_classifier(seed)
        domain = classifier.space.domain
        goal = classifier.get_target_goal(classifier.classes[0])
        question = Question(domain, goal, enumerate_points(domain)[0], seed % 3)
        stops.append(ForestSearch(classifier.core).find(question, Deadline(60)).stop.name)
    return stops


@pytest.fixture(scope="module")
def debug_results():
    paths = [str(Path(__file__).parents[1]), *sys.path]
    variables = {"SUFFICIT_JIT_DEBUG": "1", "NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-P", __file__]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def test_plain_njit_gives_the_same_outcomes(debug_results):
    expected = solve_questions()
    assert debug_results["stops"] == expected and set(expected) == {"SOLVED", "INFEASIBLE"}


def test_debug_mode_rejects_out_of_bounds_access(debug_results):
    assert debug_results["rejected"] == [[True, False, False, True]] * 4


if __name__ == "__main__":
    rejected = [[is_access_rejected(method, i) for i in (-17, 0, 15, 16)] for method in range(4)]
    print(json.dumps({"stops": solve_questions(), "rejected": rejected}))
