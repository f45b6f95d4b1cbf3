"""Python packages are installed into a prefix that another provider has built."""

import hashlib
import shutil
import subprocess

import pytest

from harness.index import Index
from harness.systems import SYSTEMS
from harvester.config import settings
from harvester.config.agent import AgentSettings
from harvester.model import AttachedWheel, EndReason, Environment
from harvester.sandbox import bundle
from harvester_agent.environments import foreign_prefix
from harvester_agent.environments.base import SetupContext
from harvester_agent.environments.cache import EnvironmentCache
from harvester_agent.environments.setup_commands import SetupRunner
from harvester_agent.errors import AttemptAborted
from harvester_agent.processes import new_tree
from harvester_agent.processes.tree import ResourceLimits
from harvester_agent.runner import host_config, workspace

pytestmark = pytest.mark.full


def sha256_of(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


def test_pins_and_wheels_are_installed_and_the_prefixs_python_runs_only_in_a_sandbox(bare_lab, monkeypatch):
    root = bare_lab.root
    index = Index(bare_lab, login="desk:secret")
    entry_points = {"alpha-1.0.dist-info/entry_points.txt": "[console_scripts]\nalpha = alpha:main"}
    alpha = index.wheel("alpha", "1.0", code="def main(): pass", more=entry_points)
    beta = shutil.move(index.wheel("beta", "1.0"), root / "beta-1.0-py3-none-any.whl")
    index.source("delta", "1.0", "import sys\nopen('delta.py', 'w').write(f'BY = {sys.version_info[:2]}')")
    prefix = shutil.copytree(SYSTEMS / "python-3.12", root / "prefix", symlinks=True)
    hook = f"import os; os.path.exists({str(beta)!r}) and open({str(root / 'escaped')!r}, 'w')"
    (prefix / "lib/python3.12/site-packages/hook.pth").write_text(hook)

    chosen = AgentSettings(
        **settings.resolve("agent", {"package_index": index.url_with_login}, root / "none")
    )
    isolation, _ = host_config.find_isolation(chosen, (), bundle.install(root / "runtime"))
    (scratch := root / "scratch").mkdir()
    workspace.open_takeover_pipe(scratch / "bell")
    runner = SetupRunner(new_tree(), scratch / "bell", lambda: ResourceLimits(256, 0, {}), lambda: None)
    cache = EnvironmentCache(root / "cache", chosen)
    context = SetupContext(cache, isolation, runner, scratch, lambda _, into: bool(shutil.copy(beta, into)))
    mount = context.mount_of(prefix)

    def install(**fields):
        wanted = Environment("3.12", **fields)
        foreign_prefix.install_pins(context, wanted, mount, mount.target / "bin/python", {})

    with pytest.raises(AttemptAborted) as refused:
        install(pins=("alpha==1.0",), hashes={"alpha==1.0": ("0" * 64,)})
    assert refused.value.ending.by is EndReason.ENVIRONMENT
    install(
        pins=("alpha==1.0", "beta==1.0", "delta==1.0", "gamma==1.0 ; os_name == 'nt'"),
        hashes={"alpha==1.0": (sha256_of(alpha),)},
        wheels={"beta==1.0": AttachedWheel(beta.name, sha256_of(beta), is_required=True)},
    )

    assert not (root / "escaped").exists()
    assert (prefix / "bin/alpha").read_text().startswith(f"#!{mount.target}/bin/python")
    code = "import alpha, beta, delta; print(delta.BY)"
    assert subprocess.check_output([prefix / "bin/python", "-c", code], text=True) == "(3, 12)\n"
