import json
import sys
from pathlib import Path

import pytest

from tradeground_base.user_code import _is_user_file, find_changed_file, track_file_reads


def test_only_read_only_user_files_are_tracked(tmp_path):
    data_path = tmp_path / "data.txt"
    log_path = tmp_path / "log.txt"
    data_path.write_text("1")
    with track_file_reads() as hashes:
        log_path.write_text(data_path.read_text())
        for path in (log_path, json.__file__, pytest.__file__):
            Path(path).read_text()
    assert list(hashes) == [str(data_path)]
    assert find_changed_file(hashes) is None
    data_path.write_text("2")
    assert find_changed_file(hashes) == str(data_path)


@pytest.mark.parametrize("name", ["/usr/src/app/data.csv", f"{sys.prefix}/data.csv", f"{sys.prefix}-data/a.csv"])
def test_path_near_python_prefix_is_user_file(name):
    assert _is_user_file(Path(name))
