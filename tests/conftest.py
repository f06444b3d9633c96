import os

from hypothesis import HealthCheck, settings

# Compiling is most of the suite's time. This skips LLVM's polish, and none of XLA's own passes.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
