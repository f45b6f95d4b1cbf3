"""With `--checkpoint folder`, a job's files are saved as they are, and its command runs again among them."""

from harvester.model import JobSpec
from harvester_agent.checkpointing.methods.base import CheckpointMethod


class FolderMethod(CheckpointMethod):
    name = "folder"
    saves_memory = False
    starts_among_inputs = False
    starts_with_scratch = True

    def signal_for(self, spec: JobSpec) -> None:
        return None
