"""The values behind a `ShardedTensor`: this rank's share, noted edits, and the whole once it is fetched."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from gradhooks._torch.ddp import plain_torch
from gradhooks.comm.checksum import checksums
from gradhooks.sharded.edits import UNEDITED, ZEROED, Edits
from gradhooks.sharded.publication import Publication
from gradhooks.sharded.split import Split

if TYPE_CHECKING:
    from gradhooks.sharded.norms import Norms


class ShardedValue:
    """It is in one of three states.

    - Sharded: `whole` is None. The values are the ranks' published shares with `edits` applied.
    - Copied: `whole` holds the same values. A rank that only reads still behaves as its peers do.
    - Overwritten: the script has changed `whole`, which alone has the values from then on.
    """

    __slots__ = (
        "__weakref__",
        "_checksum",
        "_is_overwritten",
        "device",
        "dtype",
        "edits",
        "index",
        "name",
        "norms",
        "publication",
        "share",
        "split",
        "whole",
    )

    def __init__(
        self,
        publication: Publication | None,
        name: str,
        split: Split,
        share: torch.Tensor,
        norms: "Norms | None" = None,
        index: int = 0,
    ) -> None:
        """`share` is flat. `index` is this tensor's place in `norms`."""
        self.name, self.split, self.norms, self.index = name, split, norms, index
        self.dtype, self.device = share.dtype, share.device
        self.restart(publication, share)

    def restart(self, publication: Publication | None, share: torch.Tensor) -> None:
        """From now on the values are those of these shares."""
        self.publication, self.edits = publication, UNEDITED
        self.share: torch.Tensor | None = share
        self.whole: torch.Tensor | None = None
        self._is_overwritten = False
        self._checksum: torch.Tensor | None = None  # of `whole`, once the script can write it unseen

    @property
    def needs_peers(self) -> bool:
        return self.whole is None and not self.edits.starts_from_zero

    def own_share(self, rank: int) -> torch.Tensor:
        """Without the edits. A gradient that was zeroed has let go of it, and any values will do."""
        if self.share is not None:
            return self.share
        span = self.split.span(rank)
        return torch.empty(span.stop - span.start, dtype=self.dtype, device=self.device)

    def is_overwritten(self) -> bool:
        """If the script holds a view, only the values can tell, so this then waits for the device."""
        if self._checksum is not None and not torch.equal(self._checksum, self._checksum_now()):
            self.to_write()
        return self._is_overwritten

    def to_read(self) -> torch.Tensor:
        """The whole tensor, for an operation that neither writes it nor keeps it."""
        if self.whole is None and self.publication is not None and not self.publication.keeps_copies:
            return fetch_to_host([self])[0].to(self.device)
        return self.keep_copy()

    def to_write(self) -> torch.Tensor:
        whole = self.keep_copy()
        self.publication = self.share = self._checksum = None
        self._is_overwritten = True
        return whole

    def to_alias(self) -> torch.Tensor:
        """The whole tensor, for an operation that hands its memory to the script."""
        whole = self.keep_copy()
        if self._checksum is None and not self._is_overwritten:
            self._checksum = self._checksum_now()
        return whole

    def keep_copy(self) -> torch.Tensor:
        if self.whole is None:
            self._touch()
            whole = self.split.empty(self.dtype, self.device)
            if self.edits.starts_from_zero:
                self.whole = Edits(self.edits.steps).applied_to([whole.zero_()])[0]
            else:
                self.whole = (
                    fetch_to_host([self])[0] if whole.is_cpu else whole.copy_(fetch_to_host([self])[0])
                )
        return self.whole

    def let_go(self) -> None:
        """Fetch the whole if need be, so that no rank has to keep its share for this tensor any longer."""
        self.to_write()

    def edit(self, edits: Edits, latest: Edits) -> None:
        """`edits` are all the edits so far, of which `latest` are new. It must not be overwritten."""
        self._touch()
        self.edits = edits
        if edits is ZEROED:
            self.publication = self.share = None
        if self.whole is not None:
            self.whole.copy_(latest.applied_to([self.whole])[0])
            self._checksum = None if self._checksum is None else self._checksum_now()

    def _touch(self) -> None:
        if self.publication is not None:
            self.publication.is_touched = True

    def _checksum_now(self) -> torch.Tensor:
        assert self.whole is not None
        return checksums({self.name: self.whole})[1]


def by_edits(values: Iterable[ShardedValue]) -> dict[Edits, list[int]]:
    """The places of those that have each list of edits."""
    groups: dict[Edits, list[int]] = defaultdict(list)
    for place, value in enumerate(values):
        groups[value.edits].append(place)
    return groups


def edited_shares(values: Sequence[ShardedValue], rank: int, copies: bool = True) -> list[torch.Tensor]:
    """This rank's share of each, flat and with its edits. None of them may be overwritten.

    Without `copies`, a share that has no edits is the published one, which the caller must not write.
    """
    shares = [value.own_share(rank) for value in values]
    for edits, places in by_edits(values).items():
        copying = edits.then("mul", 1) if edits is UNEDITED and copies else edits
        for place, share in zip(places, copying.applied_to([shares[p] for p in places]), strict=True):
            shares[place] = share
    return shares


def fetch_to_host(values: Sequence[ShardedValue]) -> list[torch.Tensor]:
    """A new copy of each whole tensor in host memory. Each peer is asked once for all that it has."""
    with plain_torch(), torch.inference_mode(False):
        wholes = [value.split.empty(value.dtype, "cpu") for value in values]
        wanted: dict[Publication, dict[str, tuple[Split, torch.Tensor]]] = defaultdict(dict)
        for value, whole in zip(values, wholes, strict=True):
            if value.needs_peers:
                assert value.publication is not None and value.share is not None
                wanted[value.publication][value.name] = value.split, value.split.flat(whole)
                value.split.share_of(whole, value.publication.rank).copy_(value.share)
        for publication, flats in wanted.items():
            publication.fetch(flats)
        for value, whole in zip(values, wholes, strict=True):
            if value.whole is not None:
                whole.copy_(value.whole)
            elif value.edits is not UNEDITED:  # on the device, which rounds as it does for the shares
                whole.copy_(value.edits.applied_to([whole.to(value.device)])[0])
        return wholes
