import gc
import os
import re
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# oneDNN's softmax of NaN is 0, so it is no reference. TensorFlow has not been imported yet.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
# Compiling is most of the suite's time. This skips LLVM's polish, and none of XLA's own passes.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Test processes already fill the cores, on which the idle threads of NumPy's BLAS would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Importing TensorFlow and tracing make millions of objects, few of which are garbage.
gc.set_threshold(50_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    slow = dict(f"test_{line}".partition("[")[::2] for line in lines if line[:1].isalpha())
    for item in items:
        name, _, case = item.name.partition("[")
        if name in slow and re.fullmatch(slow[name][:-1], case[:-1]):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk through all of TensorFlow's modules


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A folder with what released versions stored."""
    folder = tmp_path_factory.mktemp("stored")
    for archive in Path(__file__).parent.glob("stored/format-1*.zip"):
        zipfile.ZipFile(archive).extractall(folder)
    return folder
