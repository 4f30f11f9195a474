import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

from examples.with_ray_train import build, fit
from gradhooks.launch import embedded
from gradhooks.launch.guard import Guard
from tests.integrations.test_frameworks import EXAMPLES, needs

DRIVER = """
import shutil, sys, ray
from examples.with_ray_train import main
ray.init(address="local", num_cpus=2, num_gpus=0, include_dashboard=False, resources={"TPU": 0},
         _node_ip_address="127.0.0.1", object_store_memory=80 << 20)
result = main(f"{sys.argv[1]}/storage", {"telemetry": {"dir": f"{sys.argv[1]}/run"}})
shutil.copy(f"{result.checkpoint.path}/weights.pt", sys.argv[1])
print("finished", flush=True)
"""


def with_ddp(rank, world):
    fit(model := DDP(build()), rank, steps=30)
    return model.state_dict()


@pytest.mark.ray
@pytest.mark.slow
@pytest.mark.timeout(400)
@needs("pandas", "pyarrow")
def test_ray_train_ends_with_ddps_weights_and_keeps_its_telemetry(tmp_path, run):
    guard = Guard()
    guard.own_folder(scratch := Path(tempfile.mkdtemp(prefix="ray", dir="/tmp")))
    env = embedded.environment(os.environ, scratch) | {"RES_OPTIONS": "attempts:0"}
    try:
        command = [sys.executable, "-c", DRIVER, str(tmp_path)]
        driver = guard.start(
            command, env=env, cwd=EXAMPLES.parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        output = []
        for line in driver.stdout:
            output.append(line.decode())
            if line.endswith(b"finished\n"):
                break
    finally:
        guard.close()
    driver.wait()
    assert (tmp_path / "weights.pt").exists(), "".join(output)
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), run(2, with_ddp)[0])
    for rank in range(2):
        records = map(json.loads, (tmp_path / "run" / f"rank-{rank}.jsonl").read_text().splitlines())
        assert [record["step"] for record in records if record["kind"] == "step"] == list(range(30))
