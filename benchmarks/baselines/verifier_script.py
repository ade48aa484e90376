"""Run a verifier in its own Python, which may be as old as 3.11 and does not have sufficit."""

import json
import pickle
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import Any

_MAX_SPLIT_INPUTS = 20


def run_nnenum(job: dict[str, Any]) -> None:
    front_end = import_module("nnenum.nnenum")
    front_end.Settings.PRINT_OUTPUT = False
    result = Path(job["report"]).with_suffix(".txt")
    arguments = job["network"], job["property"], job["limit"], result, job["cores"]
    sys.argv = ["nnenum", *map(str, arguments)]
    start = perf_counter()
    front_end.main()
    _write_record(job, start, {"holds": "unsat", "violated": "sat"}.get(result.read_text()))


def run_abcrown(job: dict[str, Any]) -> None:
    """Record the time that α,β-CROWN reports itself, which excludes its start-up."""
    yaml, source = import_module("yaml"), Path(job["checkout"], "complete_verifier")
    if not (source / "abcrown.py").exists():
        raise ImportError(f"{job['checkout']} is not a checkout of alpha-beta-CROWN")
    config = yaml.safe_load(Path(source, job["config"]).read_text()) if job["config"] else {}
    general, solver = config.setdefault("general", {}), config.setdefault("solver", {})
    for key in "csv_name", "root_path":
        general.pop(key, None)
    # These need CPLEX and a Gurobi licence.
    if config.get("bab", {}).get("cut", {}).get("cplex_cuts"):
        del config["bab"]["cut"]
    if general.get("complete_verifier") == "bab-refine":
        del general["complete_verifier"]
    if job["is_tuned_for_cpu"]:
        solver["batch_size"] = 64
        for method in "alpha-crown", "beta-crown":
            solver.setdefault(method, {})["iteration"] = 5
    config_path, result = (Path(job["report"]).with_suffix(suffix) for suffix in (".yaml", ".txt"))
    config_path.write_text(yaml.safe_dump(config))
    options = {
        "config": config_path,
        "onnx_path": job["network"],
        "vnnlib_path": job["property"],
        "device": job["device"],
        "timeout": job["limit"],
        "results_file": result,
    }
    command = [sys.executable, "abcrown.py", *(f"--{k}={v}" for k, v in options.items())]
    output = subprocess.run(
        command, cwd=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    answer, seconds = re.findall(r"^Result: (\w+)\nTime: (\S+)$", output, re.MULTILINE)[-1]
    _write_record(job, 0, answer if answer in ("sat", "unsat") else None, seconds=float(seconds))


def run_marabou(job: dict[str, Any]) -> None:
    from maraboupy import Marabou

    start = perf_counter()
    network = Marabou.read_onnx(job["network"])
    options = Marabou.createOptions(
        numWorkers=job["cores"],
        snc=network.inputVars[0].size <= _MAX_SPLIT_INPUTS,
        timeoutInSeconds=max(1, round(job["limit"])),
        verbosity=0,
    )
    answer = network.solve(verbose=False, options=options, propertyFilename=job["property"])[0]
    _write_record(job, start, answer if answer in ("sat", "unsat") else None)


def run_marabou_deletion(job: dict[str, Any]) -> None:
    """Free one pixel at a time, least sensitive first, with one query for each other class."""
    from maraboupy import Marabou

    start = perf_counter()
    network = Marabou.read_onnx(job["network"])
    inputs, outputs = network.inputVars[0].ravel().tolist(), network.outputVars[0].ravel().tolist()
    options = Marabou.createOptions(numWorkers=job["cores"], verbosity=0)
    label, *other_classes = job["ranking"]
    free: set[int] = set()

    def is_reachable(other_class: int) -> bool:
        network.clearProperty()
        for pixel, (variable, value) in enumerate(zip(inputs, job["image"], strict=True)):
            radius = job["radius"] if pixel in free else 0.0
            network.setLowerBound(variable, max(value - radius, 0.0))
            network.setUpperBound(variable, min(value + radius, 1.0))
        network.addInequality([outputs[label], outputs[other_class]], [1, -1], 0, isProperty=True)
        return bool(network.solve(verbose=False, options=options)[0] != "unsat")

    for decided_count, pixel in enumerate(job["order"]):
        _write_record(job, start, None, decided=decided_count)
        if perf_counter() - start > job["limit"]:
            return
        free.add(pixel)
        if any(map(is_reachable, other_classes)):
            free.remove(pixel)
    _write_record(job, start, len(inputs) - len(free), decided=len(inputs))


def _write_record(job: dict[str, Any], start: float, answer: Any, **fields: Any) -> None:
    status = "undecided" if answer is None else "solved"
    record = {"status": status, "answer": answer, "seconds": perf_counter() - start, **fields}
    with open(job["report"], "a") as file:
        print(json.dumps(record), file=file)


def main(task: str, job_path: str, results_path: str) -> None:
    job = pickle.loads(Path(job_path).read_bytes()) | {"report": results_path}
    try:
        globals()[f"run_{task}"](job)
    except ImportError as error:
        _write_record(job, perf_counter(), None, status="missing", note=str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
