"""A machine that really boots systemd and logind, with no network but its own loopback."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import psutil

from harness.systems import CHECKOUT, DEBIAN, SYSTEMS, unpack_harvester
from harness.waiting import until

FROM_THE_STICK = (
    "PYTHONPATH=/media/harvester-packages:/media/debian-packages "
    "python3 -X pycache_prefix=/var/cache/bytecode -m harvester"  # The stick is read-only.
)
_BOOT = """
echo 0 > {cgroup}/cgroup.procs
mount -t overlay none -o lowerdir={lower},upperdir={top}/upper,workdir={top}/work {top}/root
exec systemd-nspawn --quiet --boot --directory {top}/root --machine desk --register=no --keep-unit \
    --private-network --console=pipe --link-journal=no --resolv-conf=off --timezone=off \
    --bind-ro={wheels}:/media/wheels --bind-ro={ours}:/media/harvester-packages \
    --bind-ro={libraries}:/media/debian-packages
"""


class Container:
    def __init__(self, lab):
        self._lab, self._top = lab, lab.root / "container"
        for name in ("upper/etc/systemd/system", "work", "root"):
            (self._top / name).mkdir(parents=True)
        # The kernel is the host's, so the container must load no profile into it.
        (self._top / "upper/etc/systemd/system/apparmor.service").symlink_to(os.devnull)
        (self._top / "upper/etc/pip.conf").write_text(
            "[global]\nno-index = yes\nfind-links = /media/wheels\n"
        )
        (self._top / "upper/etc/hostname").write_text("desk\n")
        (self._top / "upper/etc/machine-id").write_text(f"{os.urandom(16).hex()}\n")
        self.harvester = unpack_harvester(lab.root / "harvester-packages")
        mounts = psutil.disk_partitions(all=True)
        self._cgroup = Path(
            next(each.mountpoint for each in mounts if each.fstype == "cgroup2"),
            f"test-{os.urandom(4).hex()}",
        )
        self._nspawn = self._init = None
        self._visitors = []
        lab.cleanup.callback(self._clear_up)

    def boot(self):
        self._cgroup.mkdir(exist_ok=True)
        places = {
            "cgroup": self._cgroup,
            "lower": DEBIAN,
            "top": self._top,
            "wheels": SYSTEMS / "debian-wheels",
            "ours": self.harvester,
            "libraries": SYSTEMS / "debian-packages",
        }
        script = _BOOT.format(**{name: shlex.quote(str(path)) for name, path in places.items()})
        variables = {"SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1"}
        self._nspawn = self._lab.start("nspawn", "unshare", "--mount", "sh", "-ec", script, env=variables)

        def find_init():
            assert self._nspawn.process.poll() is None, self._nspawn.err
            with contextlib.suppress(psutil.NoSuchProcess):
                children = psutil.Process(self._nspawn.process.pid).children()
                return next((child for child in children if child.name() == "systemd"), None)

        self._init = until(find_init, "the container")
        until(lambda: self.start("systemctl is-active multi-user.target 2>&1").code == 0, "its boot")
        assert self.do("cat /run/systemd/container") == "systemd-nspawn\n", "commands must run inside it"

    def shut_down(self):
        # Shutdown would stop these, and nsenter would stop with them, and never reap them.
        for visitor in self._visitors:
            if visitor.process.poll() is None:
                for child in psutil.Process(visitor.process.pid).children():
                    child.kill()
                visitor.process.wait()
        self._init.send_signal(signal.SIGRTMIN + 4)
        self._nspawn.finish()
        self._remove_cgroups()

    def cut_power(self):
        self._init.kill()
        self._nspawn.process.wait()
        self._remove_cgroups()

    def copy_in(self, revision, folder):
        """Puts the project's files at a revision into a folder. With None, they are the checkout's own."""
        archive = self.harvester / "project.tar"
        if revision:
            subprocess.run(["git", "archive", "--output", archive, revision], cwd=CHECKOUT, check=True)
        else:
            listing = "git ls-files -z --cached --others --exclude-standard | tar -cf $0 --null -T -"
            subprocess.run(["sh", "-c", listing, archive], cwd=CHECKOUT, check=True)
        self.do(f"mkdir -p {folder}; tar -xf /media/harvester-packages/project.tar -C {folder}")
        archive.unlink()

    def start(self, script, user="root"):
        enter = (
            "nsenter",
            "--all",
            "--target",
            self._init.pid,
            "setpriv",
            "--reset-env",
            f"--reuid={user}",
            f"--regid={user}",
            "--init-groups",
        )
        self._visitors.append(self._lab.start("container", *enter, "sh", "-ec", f"cd; {script}"))
        return self._visitors[-1]

    def do(self, script, user="root"):
        return self.start(script, user).finish().out

    def json(self, command, user="root"):
        return json.loads(self.do(f"harvester {command} --json", user))

    def log_in(self, user, command, kind="wayland", role="user", seat=True):
        """Through PAM, so that logind has a session for it."""
        variables = {"XDG_SESSION_TYPE": kind, "XDG_SESSION_CLASS": role} | (
            {"XDG_SEAT": "seat0"} if seat else {}
        )
        variables |= {"WLR_BACKENDS": "headless", "WLR_RENDERER": "pixman", "WLR_LIBINPUT_NO_DEVICES": "1"}
        flags = " ".join(f"--setenv={name}={value}" for name, value in variables.items())
        self.do(f"systemd-run --collect --uid={user} -p PAMName=login {flags} {command}")

    def files(self):
        """All but what the system itself keeps changing."""
        left_out = " -o ".join(
            f"-path {path}" for path in ("/var/log", "/var/lib/systemd", "/var/cache", "/var/lib/private")
        )
        listed = self.do(f"find / /tmp /var/tmp -xdev '(' {left_out} ')' -prune -o -print").splitlines()
        return {path for path in listed if "systemd-private" not in path or "harvester" in path}

    def _clear_up(self):
        if self._init and self._init.is_running():
            self._init.kill()
        self._remove_cgroups()

    def _remove_cgroups(self):
        def remove():
            with contextlib.suppress(OSError):
                for folder, _, _ in os.walk(self._cgroup, topdown=False):
                    os.rmdir(folder)
            return not self._cgroup.exists()

        until(remove, "the container's processes to end")
