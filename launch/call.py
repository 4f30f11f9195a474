"""The script of `launch.run(function)`. The call and its result are files in the node's scratch folder."""

import os
import pickle
import sys
from pathlib import Path

import cloudpickle

if __name__ == "__main__":
    result = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).with_suffix(".result")
    callers_path, call = pickle.loads(result.with_name("call").read_bytes())
    sys.path += [entry for entry in callers_path if entry not in sys.path]
    function, args = pickle.loads(call)
    result.write_bytes(cloudpickle.dumps(function(*args)))
