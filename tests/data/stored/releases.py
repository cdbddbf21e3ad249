"""The archives that make.py wrote, for tests to open."""

import sys
import tarfile
from pathlib import Path

from tests.data.stored import stored_tasks

HERE = Path(__file__).parent
sys.modules.setdefault("stored_tasks", stored_tasks)  # the name that the runs know it by


def unpacked(release, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / release
    if not folder.exists():
        with tarfile.open(HERE / f"{release}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    return folder
