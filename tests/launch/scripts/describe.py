"""Prints what a rank finds, as one line of JSON, and writes a line of telemetry. Imports no torch."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

config = (
    json.loads(Path(os.environ["GRADHOOKS_CONFIG"]).read_text()) if "GRADHOOKS_CONFIG" in os.environ else {}
)
found = {
    "env": dict(os.environ),
    "argv": sys.argv,
    "path": sys.path,
    "cwd": os.getcwd(),
    "files": sorted(map(str, Path().rglob("*"))),
    "host": socket.gethostname(),
    "nice": os.nice(0),
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    "config": config,
    "plan": Path(plan).read_text() if (plan := config.get("strategy", {}).get("plan")) else None,
}
os.write(1, json.dumps(found).encode() + b"\n")
if "GRADHOOKS_RUN_DIR" in os.environ:
    with open(f"{os.environ['GRADHOOKS_RUN_DIR']}/rank-{os.environ['RANK']}.jsonl", "a") as file:
        print(json.dumps({"kind": "note", "host": found["host"]}), file=file)
if "--save" in sys.argv:
    Path("model.txt").write_text("weights")
