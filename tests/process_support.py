"""Runs a test's function in a new process, where a crash or a hang fails only that test."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def run(*command, cwd=None, timeout=900, **environment):
    """What the command printed. It must succeed."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if done.returncode:
        pytest.fail(f"exit status {done.returncode}\n{done.stdout[-2000:]}{done.stderr[-6000:]}")
    return done.stdout


def in_new_process(function, **environment):
    module = function.__module__
    code = f"import {module}; {module}.{function.__name__}()"
    return run(sys.executable, "-c", code, cwd=Path(__file__).parent, **environment)
