"""The failures that a user can act on. Each carries one message that names the cause."""


class JfmergeError(Exception):
    """Base of every error that jfmerge raises on purpose."""

    exit_code = 1


class InputError(JfmergeError):
    """A file, an array or an option cannot be used."""

    exit_code = 2


class ResourceError(JfmergeError):
    """The machine or the cluster cannot run the job."""

    exit_code = 3
