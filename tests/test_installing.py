"""Python as it starts in a clone's root."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def printed(code, folder):
    words = sys.executable, "-c", code
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True).stdout


def test_our_kernels_do_not_hide_another_package(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/__init__.py").touch()
    code = f"import sys; sys.path.insert(1, {str(tmp_path)!r}); import kernels; print(kernels)"
    assert tmp_path.name in printed(code, ROOT)


def test_a_clone_needs_no_symbolic_link(tmp_path):
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    shutil.copytree(
        ROOT / "xlarray", tmp_path / "xlarray", ignore=shutil.ignore_patterns("kernels")
    )
    (tmp_path / "xlarray/kernels").write_text("../kernels")  # what git makes of a link
    code = "from xlarray.kernels import formats; print(formats.__file__)"
    assert Path(printed(code, tmp_path).strip()).samefile(tmp_path / "kernels/formats.py")
