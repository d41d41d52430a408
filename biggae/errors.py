"""The errors that biggae explains in one message."""


class BiggaeError(Exception):
    """A failure with a known cause. The command line prints it without a traceback."""

    exit_status = 1


class UserError(BiggaeError, ValueError):
    """A mistake in the input or the settings. The message names the place and the mend."""

    exit_status = 2


class Interrupted(BiggaeError):
    """Training stopped on a signal, after writing a checkpoint."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number
