"""The GPU clusters that the simulator's timed mode stands in for."""

from dataclasses import asdict, dataclass

HERE = "here"
"""In place of a cluster's name: this machine's real GPUs."""


@dataclass(frozen=True)
class Cluster:
    """Rates that large kernels reach, and not the data sheets' peaks. The link's is NCCL's bus bandwidth."""

    about: str
    ranks: int
    tflops: float
    memory_gbs: float
    link_gbs: float
    switch_gbs: float  # of an all-reduce that sums
    latency_us: float
    slowdown: float  # by which time is stretched, so that two cores can keep all ranks fed

    def variables(self) -> dict[str, str]:
        """The simulator's environment."""
        rates = {f"CUDASIM_{key.upper()}": str(value) for key, value in asdict(self).items()}
        del rates["CUDASIM_ABOUT"], rates["CUDASIM_RANKS"]
        return {"CUDASIM_TIMED": "1", "CUDASIM_DEVICES": "64", **rates}


CLUSTERS = {
    "nvlink": Cluster("one node of H100s", 8, 600, 2700, 370, 480, 30, 16),
    "infiniband": Cluster("H100s on 400 Gbit/s", 8, 600, 2700, 45, 45, 100, 12),
    "pcie": Cluster("RTX 4090s on PCIe", 4, 150, 850, 10, 10, 50, 6),
    "two-cards": Cluster("RTX 4090s in a desktop", 2, 150, 850, 6, 6, 30, 4),
    "ethernet": Cluster("A100s on 25 Gbit/s", 4, 230, 1700, 2.8, 2.8, 300, 3),
}
