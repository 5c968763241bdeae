import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.hub import Hub

# Set before any library reads them. Only the `download` fixture sees the real hub.
OUTSIDE = json.loads(os.environ.setdefault("XSAGPT_TEST_OUTSIDE", json.dumps(dict(os.environ))))
HUB, HF_HOME = Hub(), tempfile.TemporaryDirectory()
os.environ |= {
    "HF_ENDPOINT": HUB.url,
    "HF_HOME": HF_HOME.name,
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_XET": "1",
    "HF_HUB_OFFLINE": "0",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "KINETO_LOG_LEVEL": "6",
    "NO_PROXY": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).parent.parent),
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}
os.environ.pop("SLURM_ARRAY_TASK_ID", None)

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402

from tests.runs import documents, write_jsonl  # noqa: E402
from xsagpt.checks.check import check_model  # noqa: E402
from xsagpt.model import ATTENTION, GPT  # noqa: E402

FINDINGS, BUILT_IN = {}, dict(ATTENTION.classes)

hypothesis.settings.register_profile(
    "quick",
    max_examples=15,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    (folder / "cache").mkdir()
    write_jsonl(folder / "corpus.jsonl", documents(200))
    return folder


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, shared, request):
    """Each test runs in its own folder, with a small corpus.jsonl. Tests share one token cache,
    except those of reading and streaming."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XSAGPT_CACHE", str(tmp_path / "cache"))
    if "own_cache" not in request.fixturenames:
        (tmp_path / "cache").symlink_to(shared / "cache")
    shutil.copy(shared / "corpus.jsonl", tmp_path)
    # Undoing `setitem` on a shipped idea leaves its class in the table, cut off from its file.
    ATTENTION.classes = dict(BUILT_IN)
    torch.manual_seed(0)


@pytest.fixture
def own_cache():
    """Asks `isolated` for an empty token cache."""


@pytest.fixture(autouse=True)
def checked_once(monkeypatch):
    """Tiny runs train the same few networks hundreds of times. One that has passed the check is
    not checked again, unless a test has replaced a variant or a method of GPT."""

    def check_once(config):
        key = (
            repr(config),
            *ATTENTION.classes.values(),
            *(module.__source__ for module in ATTENTION.files_of(config).values()),
            *filter(callable, vars(GPT).values()),
        )
        if key not in FINDINGS:
            FINDINGS[key] = check_model(config)
        return FINDINGS[key]

    monkeypatch.setattr("xsagpt.checks.check.check_model", check_once)


@pytest.fixture
def hub(own_cache):
    yield HUB
    HUB.reset()


@pytest.fixture(scope="session")
def download():
    """Runs Python with the user's own network and caches, and returns the path that it prints."""

    def run(code):
        env = OUTSIDE | {"PYTHONPATH": os.environ["PYTHONPATH"]}
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
        if done.returncode:
            pytest.skip(f"needs a download: {done.stderr.strip().splitlines()[-1]}")
        return Path(done.stdout.strip())

    return run


@pytest.fixture(scope="session")
def vocab_file(download):
    return download("from xsagpt.tokens.tokenizer import gpt2_vocabulary; print(gpt2_vocabulary())")


@pytest.fixture
def vocabulary(vocab_file, tmp_path, own_cache):
    (tmp_path / "cache/gpt2").mkdir(parents=True)
    shutil.copy(vocab_file, tmp_path / "cache/gpt2")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
