import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.triton
PRODUCTS, HOPPERS_SHARED = {"summarize_blocks", "differentiate_blocks"}, 227 << 10


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_check_compiles_all_that_any_size_needs_and_no_register_spills(capability, tmp_path, pytestconfig):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.kernels.compile_kernels", str(capability)]
    found = json.loads(subprocess.check_output(command, env=variables, cwd=pytestconfig.rootpath))
    fused = PRODUCTS | {"pick", "join_blocks", "place"} if capability == 90 else set()
    assert {kernel["name"] for kernel in found["kernels"]} == {"rank", "summarize", "compare", "differentiate", *fused}
    assert len(found["kernels"]) == found["by_the_check"]
    for kernel in found["kernels"]:
        assert kernel["reg"] > 0 and kernel["stack"] == kernel["local"] == 0, kernel
        if kernel["name"] in PRODUCTS:
            assert kernel["wgmma"] and kernel["cp.async.bulk.tensor"] and kernel["shared"] <= HOPPERS_SHARED, kernel
        else:
            assert kernel["ld.global.v4"] or kernel["name"] == "place", kernel
