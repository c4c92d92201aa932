"""What a communicator has counted."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Stats:
    """One rank's totals since `connect`, graph replays included. Lists are by rank, this one included."""

    steps: int
    rows_sent: list[int]
    """This rank's tokens that each rank served."""
    bytes_sent: list[int]
    """Of the rows that went to each rank: values, scales, picks and extras."""
    bytes_returned: list[int]
    """Of the sums that came back from each rank."""
    wait_s: list[float]
    """How long this rank waited for each rank, which shows the slow one."""
