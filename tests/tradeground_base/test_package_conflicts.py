import os
import subprocess
import sys
from pathlib import Path

import pytest

import tradeground_base
from tradeground_base.package_conflicts import GENERIC_PACKAGE_NAMES

INSTALL_DIRECTORY = Path(tradeground_base.__file__).parent.parent


def run_python(directory, *arguments):
    environment = os.environ | {"PYTHONPATH": str(INSTALL_DIRECTORY)}
    return subprocess.run([sys.executable, *arguments], cwd=directory, env=environment, capture_output=True, text=True)


def assert_conflict_reported(process, path):
    assert process.returncode == 1
    assert process.stderr.splitlines()[-1].startswith(f"ImportError: {path} shadows tradeground's package")


@pytest.mark.parametrize("name", GENERIC_PACKAGE_NAMES)
def test_module_in_working_directory_is_reported_and_not_executed(tmp_path, name):
    module_path = tmp_path / f"{name}.py"
    module_path.write_text("print('executed')")
    process = run_python(tmp_path, "-c", "import tradeground")
    assert_conflict_reported(process, module_path)
    assert process.stdout == ""


def test_package_beside_script_is_reported(tmp_path):
    package_directory = tmp_path / "project" / "sft"
    package_directory.mkdir(parents=True)
    (package_directory / "__init__.py").touch()
    (tmp_path / "project" / "main.py").write_text("import tradeground")
    process = run_python(tmp_path, "project/main.py")
    assert_conflict_reported(process, package_directory / "__init__.py")
    assert f"Rename or move {package_directory}." in process.stderr


def test_script_with_package_name_is_reported(tmp_path):
    (tmp_path / "playground.py").write_text("import tradeground")
    assert_conflict_reported(run_python(tmp_path, "playground.py"), tmp_path / "playground.py")


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import playground, tradeground"],
        ["-c", "from finrl_baseline.alphas import alpha_matrix"],
        ["-m", "tradeground", "--help"],
        ["-m", "sft.train", "--help"],
    ],
    ids=" ".join,
)
def test_every_entry_point_reports_conflict(tmp_path, arguments):
    (tmp_path / "playground.py").touch()
    assert_conflict_reported(run_python(tmp_path, *arguments), tmp_path / "playground.py")


def test_data_directories_do_not_conflict(tmp_path):
    for name in GENERIC_PACKAGE_NAMES:
        (tmp_path / name).mkdir()
        (tmp_path / name / "data.csv").touch()
    process = run_python(tmp_path, "-c", "import tradeground, trajectories; print(trajectories.__file__)")
    assert process.stdout.strip() == str(INSTALL_DIRECTORY / "trajectories" / "__init__.py"), process.stderr


@pytest.mark.parametrize(
    ("filename", "source"),
    [
        ("playground.py", "from playground import WINDOW"),
        ("playground.py", "import playground; playground.WINDOW"),
        ("sft/constants.py", "from sft.constants import WINDOW"),
    ],
)
def test_module_beside_agent_file_is_reported(tmp_path, filename, source):
    directory = tmp_path / "agents"
    module_path = directory / filename
    module_path.parent.mkdir(parents=True)
    module_path.write_text("WINDOW = 20")
    (directory / "agent.py").write_text(source)
    code = (
        "import pathlib, tradeground_base.user_code\n"
        "tradeground_base.user_code.load_user_module(pathlib.Path('agents/agent.py'))"
    )
    process = run_python(tmp_path, "-c", code)
    assert f"{directory / Path(filename).parts[0]} is shadowed by tradeground's package" in process.stderr
