"""An environment for each peer, so that its pins do not hold the others back."""

from __future__ import annotations

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

PACKAGES = {
    "datasets": ["datasets"],
    "ray": ["ray[data]"],
    # These two import only beside older libraries.
    "petastorm": ["petastorm", "numpy<2", "pandas<2.2", "pyarrow<15", "pyspark<4", "setuptools<80"],
    "merlin": [
        "numpy==1.24.4",
        "pandas==1.5.3",
        "pyarrow==11.0.0",
        "dask==2023.3.2",
        "distributed==2023.3.2",
        "numba==0.57.1",
        "npy-append-array==0.9.16",
        "betterproto<2",
        "tensorflow-metadata",
        "pynvml<11.5",
    ],
}
# These are installed without their dependencies, which include packages for the GPU.
PACKAGES_WITHOUT_DEPENDENCIES = {"merlin": ["merlin-core==23.8.0", "merlin-dataloader==23.8.0"]}
# These ask the peers to stay offline, send no usage reports and show no progress bars.
QUIET_VARIABLES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # so that it binds to loopback
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def python_of(peer: str | None, root: Path) -> str:
    """Return the interpreter of a peer's environment, which is installed on first use."""
    if peer is None:
        return sys.executable
    folder = root / "environments" / peer
    python = folder / "bin" / "python"
    stamp = folder / "installed"
    wanted = repr(PACKAGES[peer])
    is_current = stamp.exists() and stamp.read_text() == wanted
    if not is_current:
        venv.create(folder, clear=True, symlinks=True)
        # What a peer does not pin, torch above all, comes from the environment that runs this.
        (site_packages,) = folder.glob("lib/*/site-packages")
        (site_packages / "base.pth").write_text(sysconfig.get_path("purelib"))
        install = [python, "-m", "pip", "install", "-qq", "--no-warn-conflicts"]
        subprocess.run([*install, *PACKAGES[peer]], check=True)
        if peer in PACKAGES_WITHOUT_DEPENDENCIES:
            subprocess.run(
                [*install, "--no-deps", *PACKAGES_WITHOUT_DEPENDENCIES[peer]], check=True
            )
        stamp.write_text(wanted)
    return str(python)
