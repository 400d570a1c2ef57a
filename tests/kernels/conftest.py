"""On a CPU these tests need TRITON_INTERPRET=1, and on a GPU they must run without it."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]
