import shutil
from pathlib import Path

import pytest
import verl

INSTALLED = Path(verl.__file__).parent


@pytest.fixture(scope="session")
def copy_of_verl(tmp_path_factory):
    root = tmp_path_factory.mktemp("tree") / "verl"
    shutil.copytree(INSTALLED, root)
    return root


@pytest.fixture
def edit(copy_of_verl):
    """Changes a file of the copy until the test ends."""
    originals = {}

    def change(file, old, new):
        path = copy_of_verl / file
        text = path.read_text()
        assert old in text
        originals.setdefault(path, text)
        path.write_text(text.replace(old, new))

    yield change
    for path, text in originals.items():
        path.write_text(text)
