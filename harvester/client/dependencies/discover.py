"""Chooses where a job's software comes from, and has it pinned."""

from msgspec.structs import replace

from harvester.client.commands.job_command import JobCommand
from harvester.client.dependencies import conda, project_of
from harvester.client.dependencies.usage import Submission
from harvester.client.input_files import InputSelection
from harvester.jobs.request import JobRequest
from harvester.membership.member import MemberFolder
from harvester.model import Environment


def find(request: JobRequest, selection: InputSelection, member: MemberFolder) -> Environment | None:
    """Returns the job's environment, and adds what must travel of it to the selection.

    Each kind's code is imported only once it is needed, since that would delay every submission.
    """
    notebook = None
    if selection.command[0].endswith(".ipynb") and not selection.tasks:
        from harvester.client.commands.notebooks import Notebook

        notebook = Notebook(selection)
    if request.image:
        from harvester.client.dependencies.images import pinning

        cache = member.make("images")
        return pinning.pin(request.image, selection, cache, runs_entrypoint=request.runs_entrypoint)
    if request.python:
        return None
    project = project_of(selection.root)
    command = JobCommand(request, selection, project or selection.root)
    usage = notebook.add_to(command.usage) if notebook else command.usage
    submission = Submission(selection, project or selection.root, member.make("packages"), usage)
    environment = _find_packages(submission, has_project=bool(project))
    programs = command.programs(environment, member)
    return replace(environment or Environment(), programs=programs) if programs else environment


def _find_packages(submission: Submission, *, has_project: bool) -> Environment | None:
    usage = submission.usage
    if conda.may_apply(submission.selection.root, usage):
        from harvester.client.dependencies.conda import choosing

        if found := choosing.find(submission):
            return found
    if not (has_project or usage.runs_python or usage.interpreter or usage.extras or usage.requirements):
        return None
    from harvester.client.dependencies import python_packages

    return python_packages.find(submission)
