"""Benchmarks. Run them from the root of the repository, as `python -m benchmarks.NAME`."""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # it would ask the internet when it is imported
