import functools
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

import traceattn

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent

# These start torch, a browser, a notebook's kernel or many commands, or search through many random inputs.
SLOW = (
    "recorder/*", "scratch/*", "sizes/*", "modules/test_learning.py", "modules/test_recorded_scripts.py",
    "trials/test_applying.py", "trials/test_command.py", "trials/test_frameworks.py", "watch/test_watching.py",
    "watch/test_notebooks.py", "causes/test_lines.py", "attention/test_cpu_traces.py",
    "sharing/test_repro.py", "render/test_browser*", "test_notebooks.py", "test_hta.py", "trace/test_damage.py",
    "test_properties.py", "trials/test_checks.py", "cost/test_models.py", "job/test_jobs.py", "command/*",
)  # fmt: skip


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Leave out the slow tests.")


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("quick") and any(collection_path.match(f"tests/{one}") for one in SLOW)) or None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _signals_as_in_a_terminal():
    """A background job ignores Ctrl-C and nohup a hang-up, and the commands under test would inherit that."""
    for number, handler in ((signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, signal.SIG_DFL)):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, handler)


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def sample():
    """The path of a sample trace."""
    return lambda name: ROOT / "sample_traces" / f"{name}.json.xz"


@pytest.fixture(scope="session")
def loaded(sample):
    """The report on a sample trace."""
    return functools.cache(lambda name: traceattn.load(sample(name)))


@pytest.fixture
def command(tmp_path):
    """Runs the installed command in an empty folder, and checks its exit status."""

    def run(*args, status=0):
        program = Path(sys.executable).with_name("traceattn")
        done = subprocess.run([program, *map(str, args)], capture_output=True, encoding="utf-8", cwd=tmp_path)
        assert done.returncode == status, done.stderr
        return done

    return run
