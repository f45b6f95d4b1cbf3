"""This runs a command on another kernel and another processor: Debian 12's Linux 6.1, emulated by QEMU.

The machine has no disk and no network device. Its first stage, in the initramfs, builds a root on a tmpfs and
mounts the host's folders there over 9P. It then switches to that root, because bubblewrap cannot pivot out of
an initramfs. The second stage runs the command, leaves the result in a folder of the host's, and powers off.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from harness.systems import CHECKOUT, SYSTEMS

UNPACKED = SYSTEMS / "virtual-machine"
_NOBODY = 65534
_BOOT_ALLOWANCE_S = 120
_RESULTS = Path("/run/results")
# Each module comes after those that it needs.
_MODULES = (
    *("virtio_ring", "virtio", "virtio_pci_legacy_dev", "virtio_pci_modern_dev", "virtio_pci", "virtio-rng"),
    *("netfs", "fscache", "9pnet", "9pnet_virtio", "9p"),
    *("unix_diag", "inet_diag", "tcp_diag"),
)

_FIRST_STAGE = """#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
for module in {modules}; do insmod "/$module.ko"; done
ip link set lo up
mkdir /new
mount -t tmpfs -o mode=755 root /new
cd /new
mkdir -p proc sys dev run tmp var/tmp
for name in bin sbin lib lib64; do ln -s "usr/$name" "$name"; done
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t devtmpfs devtmpfs dev
mkdir dev/pts dev/shm
mount -t devpts devpts dev/pts
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
for folder in tmp var/tmp dev/shm; do mount -t tmpfs tmpfs "$folder"; done
{mounts}
cp /bin/busybox /second-stage run/
exec switch_root /new /run/busybox sh /run/second-stage
"""

_SECOND_STAGE = """
{command} </dev/null >{results}/output 2>&1
echo $? >{results}/exit-code
/run/busybox sync
/run/busybox poweroff -f
"""


class Outcome(NamedTuple):
    """This is how a command ended. Its output has standard output and standard error together."""

    exit_code: int
    output: str


class _Share(NamedTuple):
    on_host: Path
    in_guest: Path
    is_writable: bool = False


def run_in_virtual_machine(
    command_line: str, shared: Path, cpu: str = "max", timeout_s: float = 600, *, as_root: bool = False
) -> Outcome:
    """Runs a shell command line in `shared`, the only folder of the host's that it can change.

    Unless `as_root`, it runs as that folder's owner, so a folder of root's is first given to `nobody`.
    `cpu` is one of QEMU's models, such as "SandyBridge". A command that outlasts `timeout_s` ends with 124.
    """
    assert (UNPACKED / "unpacked").exists(), "scripts/test --full makes it"
    shared = shared.absolute()
    if shared.stat().st_uid == 0 and not as_root:
        subprocess.run(["chown", "-R", f"{_NOBODY}:{_NOBODY}", shared], check=True)
    with tempfile.TemporaryDirectory(prefix="virtual-machine-") as temporary:
        results = Path(temporary, "results")
        results.mkdir()
        shares = [
            *(_Share(folder, folder) for folder in _read_only_folders()),
            _Share(shared, shared, is_writable=True),
            _Share(results, _RESULTS, is_writable=True),
        ]
        initramfs = _make_initramfs(Path(temporary), shares, _as_owner(command_line, shared, timeout_s))
        console = subprocess.run(
            _qemu_command(cpu, initramfs, shares),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=timeout_s + _BOOT_ALLOWANCE_S,
        ).stdout
        assert (results / "exit-code").exists(), f"the virtual machine stopped early:\n{console}"
        exit_code = int((results / "exit-code").read_text())
        return Outcome(exit_code, (results / "output").read_text(errors="replace"))


def _read_only_folders() -> list[Path]:
    """Returns the folders to show, without those that another one already contains."""
    wanted = map(Path, ("/usr", "/etc", CHECKOUT, SYSTEMS, sys.prefix, sys.base_prefix))
    folders = {spelling for folder in wanted for spelling in (folder, folder.resolve())}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


def _as_owner(command_line: str, shared: Path, timeout_s: float) -> list[str]:
    owner = shared.stat()
    path = os.pathsep.join([str(Path(sys.executable).parent), "/usr/local/bin", "/usr/bin", "/usr/sbin"])
    return [
        *("/usr/bin/setpriv", f"--reuid={owner.st_uid}", f"--regid={owner.st_gid}", "--clear-groups"),
        *("/usr/bin/env", "-i", f"--chdir={shared}", f"PATH={path}", "HOME=/tmp", "LANG=C.UTF-8"),
        *("timeout", "--kill-after=5", str(timeout_s), "sh", "-c", command_line),
    ]


def _mount_command(tag: str, share: _Share) -> str:
    # Without a cache of some kind, 9P refuses shared writable mappings.
    caching = "cache=mmap" if share.is_writable else "ro,cache=loose"
    target = shlex.quote(f"/new{share.in_guest}")
    return f"mkdir -p {target}\nmount -t 9p -o trans=virtio,msize=512000,{caching} {tag} {target}"


def _make_initramfs(folder: Path, shares: list[_Share], command: list[str]) -> Path:
    tree = folder / "tree"
    (tree / "bin").mkdir(parents=True)
    shutil.copy(UNPACKED / "bin/busybox", tree / "bin")
    for module in (UNPACKED / "lib/modules").rglob("*.ko"):
        if module.stem in _MODULES:
            shutil.copy(module, tree)
    mounts = "\n".join(_mount_command(f"share{number}", share) for number, share in enumerate(shares))
    (tree / "init").write_text(_FIRST_STAGE.format(modules=" ".join(_MODULES), mounts=mounts))
    (tree / "init").chmod(0o755)
    (tree / "second-stage").write_text(_SECOND_STAGE.format(command=shlex.join(command), results=_RESULTS))
    subprocess.run("find . | cpio --quiet -o -H newc >../initramfs", shell=True, cwd=tree, check=True)
    return folder / "initramfs"


def _qemu_command(cpu: str, initramfs: Path, shares: list[_Share]) -> list[str | Path]:
    (kernel,) = UNPACKED.glob("boot/vmlinuz-*")
    command = [
        *("qemu-system-x86_64", "-accel", "tcg", "-cpu", cpu, "-m", "3G", "-nodefaults", "-nic", "none"),
        *("-display", "none", "-serial", "stdio", "-device", "virtio-rng-pci"),
        *("-kernel", kernel, "-initrd", initramfs),
        # A failure in either stage makes the kernel panic and reboot, which ends QEMU.
        *("-no-reboot", "-append", "console=ttyS0 quiet panic=-1 mitigations=off"),
    ]
    for number, share in enumerate(shares):
        path = str(share.on_host).replace(",", ",,")
        options = f"local,path={path},mount_tag=share{number},security_model=none,multidevs=remap"
        command += ["-virtfs", options if share.is_writable else f"{options},readonly=on"]
    return command
