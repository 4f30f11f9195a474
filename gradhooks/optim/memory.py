"""Find parameters that share memory. A gather of one would overwrite what a rank has done to the other."""

from collections.abc import Iterable

import torch

from gradhooks.optim.share import values_of


def overlapping(parameters: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The sets of two or more different parameters whose memory overlaps, each in the given order."""
    spans = []
    for place, parameter in enumerate({id(p): p for p in parameters}.values()):
        values = values_of(parameter)
        if type(values) is torch.Tensor and values.layout == torch.strided and values.numel():
            last = sum(
                (size - 1) * stride for size, stride in zip(values.shape, values.stride(), strict=True)
            )
            start = values.data_ptr()
            spans.append(
                (str(values.device), start, start + (last + 1) * values.element_size(), place, parameter)
            )
    groups: list[dict[int, torch.Tensor]] = []
    reached = "", 0
    for device, start, stop, place, parameter in sorted(spans, key=lambda span: span[:4]):
        if (device, start) >= reached:
            groups.append({})
        groups[-1][place], reached = parameter, max(reached, (device, stop))
    return [[group[place] for place in sorted(group)] for group in groups if len(group) > 1]
