"""The exceptions of ep_comm."""

from ep_comm.data.printable import printable, printable_lines


class Error(Exception):
    """The base of everything that ep_comm raises."""

    _has_lines = False
    """Otherwise a line break in the message came with a name."""

    def __str__(self) -> str:
        return (printable_lines if self._has_lines else printable)(super().__str__())


class ArgumentError(Error, ValueError):
    """An argument, a setting or the order of calls is wrong."""


class CheckpointError(Error, ValueError):
    """A checkpoint can't be read, or doesn't hold what it claims."""


class UnavailableError(Error, RuntimeError):
    """This machine can't provide a transport, a backend or the memory that was asked for."""


class FaultError(Error, RuntimeError):
    """A step failed between ranks, and no other can run before `recover`. `rank` is the rank at fault, if known."""

    _has_lines = True

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class MismatchError(FaultError, ArgumentError):
    """Ranks disagree about a setting or about the arguments of a step."""
