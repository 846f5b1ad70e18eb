"""The errors that a user can act on. The command line prints them without a traceback."""


class InputError(Exception):
    """A file, setting or argument is wrong. Each problem names its place and its cause."""

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = problems


class StageError(Exception):
    """A stage stopped on good input. What it had finished is kept."""


def first_line(error: Exception) -> str:
    """Of a library's error, whose other lines are seldom of use."""
    return str(error).strip().partition("\n")[0]
