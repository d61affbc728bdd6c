"""Failures that end a command with one line on standard error."""


class CommandError(Exception):
    """The command could not do what was asked."""

    exit_status = 1


class UsageError(CommandError):
    """A flag, variable or configuration file is wrong."""

    exit_status = 2
