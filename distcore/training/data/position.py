"""How far a job has got in one dataset."""

from __future__ import annotations

from typing import NamedTuple


class Position(NamedTuple):
    """Checkpoints store it as a plain dict."""

    epoch: int = 0
    #: What has been trained on in this epoch: global samples of an indexed dataset, or this rank's batches of a stream.
    offset: int = 0
    #: What a stream's ``state_dict()`` returned; or, where it is read by workers, its loader's.
    state: object = None
    #: The number of loader workers, on which the order of a stream's samples depends.
    workers: int = 0
    #: Whether this rank's stream has run out in this epoch, while other ranks' go on.
    is_exhausted: bool = False


class Item(NamedTuple):
    """One batch on its way to the script."""

    batch: object
    rows: int
    #: The position once this batch has been trained on.
    after: Position
    #: Whether some data rank has no sample of this global batch.
    has_empty_shares: bool
