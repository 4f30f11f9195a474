"""torchrun itself, run so that it leaves each failed rank's exit code in a file, in place of a traceback."""

import json
import sys
from pathlib import Path


def main(result: str, arguments: list[str]) -> int:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    try:
        run(parse_args(arguments))
    except ChildFailedError as error:
        Path(result).write_text(json.dumps({rank: each.exitcode for rank, each in error.failures.items()}))
        return 1
    except SignalException as error:
        return 128 + int(error.sigval)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
