import pytest
import torch.distributed as dist


@pytest.fixture
def as_rank(monkeypatch):
    """`as_rank(sampler, rank, world)` is the list that the sampler gives on that rank."""

    def as_rank(sampler, rank, world):
        with monkeypatch.context() as patch:
            for name, value in {"is_initialized": True, "get_rank": rank, "get_world_size": world}.items():
                patch.setattr(dist, name, lambda value=value: value)
            return list(sampler)

    return as_rank
