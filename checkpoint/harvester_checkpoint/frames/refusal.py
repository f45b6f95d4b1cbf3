"""Defines the errors that say why a snapshot cannot be taken."""


class Unsavable(Exception):
    """The job holds something that cannot be saved.

    `what` is a noun phrase, and `cure` says what to change.
    """

    def __init__(self, what: str, cure: str = "") -> None:
        super().__init__(what)
        self.what = what
        self.cure = cure
        self.holder = ""
        """This names the variable, or the library's attribute, that leads to the object."""

    def __str__(self) -> str:
        cause = f"{self.holder} holds {self.what}" if self.holder else self.what
        return f"{cause}; {self.cure}" if self.cure else cause


class NotHere(Unsavable):
    """The job cannot be saved at this line, but another line may do.

    An empty text means that the job will pass this place in a moment.
    """


class Lasting(Unsavable):
    """No later safe point will be any better."""


SAVE_THE_PROCESS = "on x86-64 Linux, --checkpoint process saves the job whole"
LET_GO = f"close or `del` it before the long loop, or give it an adapter; {SAVE_THE_PROCESS}"


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
