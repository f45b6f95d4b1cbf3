"""What the agent tells the engine as it starts. Reading it imports nothing, as every job waits for that."""

import marshal

FILE_NAME = "plan"
MAIN_PID = 2
"""The job's main process has this id, as it has under bubblewrap alone."""


class Plan:
    def __init__(
        self,
        command: list[str],
        variables: dict[str, str],
        is_resuming: bool,
        has_network: bool,
        own_folders: list[str],
        shares: list[str],
        environment: str = "",
        mounts: list[tuple[str, str]] | None = None,
        is_trial: bool = False,
        is_early: bool = False,
        has_image: bool = False,
        folder: str = "",
    ) -> None:
        self.command = command
        self.variables = variables
        """These are the job's variables. The engine has others, since `LD_PRELOAD` could break it."""
        self.is_resuming = is_resuming
        self.is_early = is_early
        """The job still runs elsewhere, so the image will be replaced by a later one before it is resumed."""
        self.has_network = has_network
        self.own_folders = own_folders
        """The agent saves the files in these folders, and puts them back."""
        self.shares = shares
        """These folders are the same on every machine that has them, so their files do not travel."""
        self.environment = environment
        """Every machine builds this folder from the same packages or layers. It is empty if there is none."""
        self.mounts = mounts or []
        """The engine shows each of these folders at another path. Under a sandbox, that does so instead."""
        self.is_trial = is_trial
        """`harvester verify` may ask for a save at once, so the engine gets ready before the job starts."""
        self.has_image = has_image
        """The job runs in a container image, which the engine enters before it starts or resumes the job."""
        self.folder = folder
        """The job starts here, if that is not the engine's own working folder."""

    def encode(self) -> bytes:
        return marshal.dumps(vars(self))

    @classmethod
    def decode(cls, data: bytes) -> "Plan":
        return cls(**marshal.loads(data))
