"""Connects a job's runtime to its agent."""

import os

from harvester_checkpoint import control
from harvester_checkpoint.runtime import descriptors


class CalledOff(BaseException):
    """The agent has called off this save.

    It is no `Exception`, so code that retries after errors lets it pass.
    """


class AgentChannel:
    """The pipes to the agent, the control files, and the settings that the agent left there."""

    def __init__(self, answers: int, messages: int, folder: str) -> None:
        self._answers = descriptors.adopt(answers)
        self._messages = descriptors.adopt(messages)
        self.flag = os.path.join(folder, control.FLAG_FILE)
        self.image_pipe = os.path.join(folder, control.IMAGE_PIPE)
        self.image = os.path.join(folder, control.IMAGE_FOLDER)
        with open(os.path.join(folder, control.CONFIG_FILE), "rb") as file:
            self.config = control.RuntimeConfig.decode(file.read())

    def say(self, word: str, why: str = "", paused_s: float = 0) -> bool:
        """Sends a message, waits for the answer, and returns whether that was true."""
        os.write(self._messages, control.message(word, why, paused_s))
        answer = os.read(self._answers, 64)
        if not answer:
            os._exit(1)  # The agent is gone, and no guest outlives its agent.
        return answer.strip() == b"true"

    def check_save_is_wanted(self) -> None:
        with open(self.flag, "rb", buffering=0) as flag:
            if flag.read(1)[0] == control.GIVE_UP:
                raise CalledOff("saving it takes more memory than its machine can spare")


_channel: AgentChannel | None = None


def to_agent() -> AgentChannel | None:
    """Returns the channel. It is None outside a pool, and in any process but a job's main one."""
    global _channel
    process, _, where = os.environ.get(control.VARIABLE, "").partition(":")
    if process not in (str(os.getpid()), f"{control.CHILD_OF}{os.getppid()}"):
        return None
    if _channel is None:
        answers, messages, folder = where.split(":", 2)
        _channel = AgentChannel(int(answers), int(messages), folder)
    return _channel
