"""The errors that the command line prints without a traceback."""


class UserError(ValueError):
    """A setting, file or environment that the user can fix. The message names the cause."""


class UnsupportedVersionError(UserError):
    """A stored file has a format version that this release can't read."""


class Preempted(Exception):
    """SIGTERM arrived, and the run has been saved."""
