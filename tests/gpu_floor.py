"""Print the timed model's step with no reduction beside this GPU's. It is a stage of `tests.gpu_check`.

The model runs on the simulator, which needs g++ and a CUDA 13 build of torch. Without those, the real figures
are printed alone, to be compared with the floors in docs/benchmarks.md.
"""

import json
import subprocess
import sys
from pathlib import Path

_SIMULATOR = Path(__file__).parent / "cudasim" / "run"
_CLUSTERS = {"4090": "pcie", "A100": "ethernet"}  # for any other GPU, the model's is an H100


def floors(cluster, *prefix):
    """The GPU's name, and each model's row."""
    options = ["--cluster", cluster, "--ranks", "1", "--contenders", "floor", "--json"]
    command = [*prefix, sys.executable, "-m", "gradhooks", "bench", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    result = json.loads(done.stdout)
    return result["setting"]["gpu"], {each["workload"]: each["contenders"][0] for each in result["workloads"]}


def shown(row):
    return f"{row['median_ms']:.1f} ms and {row['peak_bytes'] / 2**30:.2f} GiB"


def main():
    gpu, real = floors("here")
    cluster = next((cluster for name, cluster in _CLUSTERS.items() if name in gpu), "nvlink")
    try:
        modelled = floors(cluster, "env", "CUDASIM_SLOWDOWN=3", _SIMULATOR)[1]
    except RuntimeError as error:
        modelled = {}
        print(f"The model could not run here:\n{error}")
    for name, row in real.items():
        beside = f"; the model of {cluster} gives {shown(modelled[name])}" if modelled else ""
        print(f"{name}: {shown(row)} on {gpu}{beside}")


if __name__ == "__main__":
    main()
