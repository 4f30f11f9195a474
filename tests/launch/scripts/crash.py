"""A plain torch.distributed script whose last rank raises, while its peers wait for it in a collective."""

import os
import sys
import time

import torch.distributed as dist

dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == dist.get_world_size() - 1:
    try:
        try:
            {}["batch"]
        except KeyError as error:
            raise ValueError("the data ran out") from error
    except ValueError:
        if delay := float(sys.argv[1]):
            dist.destroy_process_group()  # its peers now fail, and print their errors, before it does
            time.sleep(delay)
        sys.excepthook(*sys.exc_info())
        os._exit(7)
dist.barrier()
