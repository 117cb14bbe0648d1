"""A checkout in which Git wrote each symlink as a text file."""

import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


def test_subpackages_import_without_symlinks(tmp_path):
    shutil.copytree(CHECKOUT / "lzapp", "lzapp", symlinks=True)
    for name in ("configs", "datamodules", "kernels", "lightning_modules"):
        shutil.copytree(CHECKOUT / name, name, ignore=shutil.ignore_patterns("__pycache__"))
        Path("lzapp", name).unlink()
        Path("lzapp", name).write_text(f"../{name}")
    code = "import lzapp.kernels.compiler.errors as module; print(module.__file__)"
    # -S leaves out site-packages, where an installed lzapp would provide the module.
    output = subprocess.check_output([sys.executable, "-S", "-c", code], text=True)
    assert Path(output.strip()) == tmp_path / "kernels" / "compiler" / "errors.py"
