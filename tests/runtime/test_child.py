import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from sufficit import InputError, SolverError, TimeLimitError
from sufficit.runtime.child import WorkerProcess, report, run_in_child
from sufficit.runtime.clock import validate_time_limit

HOLD_THE_GIL = "sum(range(10**12))"


def wait_until_exited(pid):
    for _ in range(100):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_worker_is_reused_after_output_and_errors():
    pid = run_in_child("x", os.getpid, seconds=30)
    assert run_in_child("x", os.write, 1, b"noise", seconds=30) == 5
    assert run_in_child("x", bytes, b"a" * 10**6, seconds=30) == b"a" * 10**6
    with pytest.raises(SolverError, match="'x' failed: ValueError"):
        run_in_child("x", int, "one", seconds=30)
    with pytest.raises(InputError, match="time_limit"):
        run_in_child("x", validate_time_limit, -1, seconds=30)
    reports = []
    run_in_child("x", report, 7, seconds=30, on_report=reports.append)
    assert reports == [7]
    assert run_in_child("x", os.getpid, seconds=30) == pid != os.getpid()


def test_an_overrun_is_killed_and_a_crash_is_named():
    child = WorkerProcess()
    pid, start = child.call("x", os.getpid, seconds=30), time.perf_counter()
    with pytest.raises(TimeLimitError):
        child.call("x", eval, HOLD_THE_GIL, seconds=0.2)
    assert time.perf_counter() - start < 1.2
    assert not child.is_alive and not psutil.pid_exists(pid)
    with pytest.raises(SolverError, match=r"'x' crashed \(exit status 3\)"):
        child.call("x", os._exit, 3, seconds=30)
    assert child.call("x", abs, -1, seconds=30) == 1
    child.close()


def test_a_worker_that_is_slow_to_start_outlives_a_short_time_limit(tmp_path, monkeypatch):
    gate = tmp_path / "gate"
    source = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)"
    (tmp_path / "slow_library.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    child = WorkerProcess()
    for _ in range(2):
        with pytest.raises(TimeLimitError):
            child.call("x", abs, -1, seconds=0.05, imports=["slow_library"])
        assert child.is_alive
    gate.touch()
    assert child.call("x", abs, -2, seconds=30, imports=["slow_library", "no_such_library"]) == 2
    child.close()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker needs the GIL to leave")
@pytest.mark.parametrize("ending", ["SIGINT", "SIGKILL"])
def test_the_worker_ends_with_a_script_that_has_no_main_guard(ending, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, signal\n"
        "from sufficit.runtime.child import run_in_child\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "print(run_in_child('x', os.getpid, seconds=30), flush=True)\n"
        f"run_in_child('x', eval, {HOLD_THE_GIL!r}, seconds=30)\n"
    )
    command = [sys.executable, script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        worker = int(parent.stdout.readline())
        time.sleep(0.3)
        parent.send_signal(signal.Signals[ending])
        parent.wait(5)
    assert wait_until_exited(worker)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_fork_starts_its_own_worker():
    script = (
        "import os, sys\n"
        "from sufficit.runtime.child import run_in_child\n"
        "worker = lambda: run_in_child('x', os.getpid, seconds=30)\n"
        "first = worker()\n"
        "if not os.fork(): sys.exit(worker() == first)\n"
        "sys.exit(os.wait()[1] != 0 or worker() != first)\n"
    )
    assert subprocess.call([sys.executable, "-c", script], timeout=60) == 0
