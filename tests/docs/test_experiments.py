"""The scripts behind the manual's figures use the package's insides, and must keep up with them."""

import subprocess
import sys

from doc_examples import ROOT


def test_every_script_imports():
    folders = [ROOT / "experiments" / name for name in (".", "scale", "speed", "study")]
    scripts = {file.stem for folder in folders for file in folder.glob("*.py")}
    scripts.remove("arm_pfl")  # pfl is not installed.
    code = f"import sys; sys.path += sys.argv[1:]\nfor name in {sorted(scripts)}: __import__(name)"
    done = subprocess.run([sys.executable, "-c", code, *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
