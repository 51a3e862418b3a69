"""The error for input that mqjax does not accept."""


class Refusal(ValueError):
    """Its message names the setting, the value and the fix, so the command prints nothing else."""
