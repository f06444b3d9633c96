import os
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Compiling is most of the suite's time. This skips LLVM's polish, and none of XLA's own passes.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# As `import symrl` does, if it comes first. oneDNN's softmax of NaN is 0, so it is no reference.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    """A folder with what released versions stored."""
    folder = tmp_path_factory.mktemp("stored")
    for archive in Path(__file__).parent.glob("stored/format-1*.zip"):
        zipfile.ZipFile(archive).extractall(folder)
    return folder
