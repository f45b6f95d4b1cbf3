"""Writes the text of the files that systemd, polkit and Linux desktops read."""

import re
from collections.abc import Sequence
from pathlib import Path

from harvester.config.agent import AgentSettings
from harvester.errors import HarvesterError

_STOP_MARGIN_S = 10
SLICE = "harvester.slice"
SLICE_TEXT = """\
[Unit]
Description=Harvester's agent and its guests

[Slice]
CPUWeight=1
IOWeight=1
"""
"""A service in the usual slice would share the CPU with the owner half and half, whatever its priority."""

# Whatever covers part of /proc, or limits namespaces or system calls, would stop bubblewrap; whatever limits
# devices would hide the GPUs. So the agent does without those, and the coordinator has them.
_HARDENING = """\
NoNewPrivileges=yes
ProtectSystem=strict
ProtectHome=tmpfs
PrivateTmp=yes
ProtectKernelModules=yes
LockPersonality=yes
RestrictRealtime=yes
RestrictAddressFamilies=AF_UNIX AF_INET AF_INET6 AF_NETLINK
SystemCallArchitectures=native
"""
_COORDINATORS_HARDENING = """\
CapabilityBoundingSet=CAP_NET_BIND_SERVICE
AmbientCapabilities=CAP_NET_BIND_SERVICE
PrivateDevices=yes
ProtectClock=yes
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelTunables=yes
ProtectProc=invisible
RestrictNamespaces=yes
RestrictSUIDSGID=yes
SystemCallFilter=@system-service
SystemCallErrorNumber=EPERM
UMask=0077
"""
_TO_CHANGE_ACCOUNT = (
    "CAP_CHOWN CAP_DAC_OVERRIDE CAP_FOWNER CAP_KILL CAP_SETGID CAP_SETUID CAP_SYS_NICE CAP_SYS_PTRACE"
)
_TO_MAKE_NAMESPACES = "CAP_SYS_ADMIN CAP_NET_ADMIN CAP_SETPCAP CAP_NET_BIND_SERVICE"
# The NVIDIA driver makes its devices on first use, through a setuid helper that the service may not run.
# The "+" runs this line as root outside the service's restrictions, and the "-" lets it fail.
_MAKE_GPU_DEVICES = (
    'ExecStartPre=-+/bin/sh -c "if command -v nvidia-smi >/dev/null; '
    'then timeout 30 nvidia-smi -L; nvidia-modprobe -u -c 0; fi"'
)


def service(
    daemon: str, command: Sequence[str], home: Path, account: str | None, agent: AgentSettings
) -> str:
    """Returns a unit file.

    Without an account it is for a user's own systemd, which cannot restrict a service.
    """
    lines = [
        "[Unit]",
        f"Description=Harvester's {daemon}",
        *(
            ["Wants=network-online.target", "After=network-online.target harvester-coordinator.service"]
            if account and daemon == "agent"
            else []
        ),
        *(["After=network.target"] if account and daemon == "coordinator" else []),
        f"ConditionPathExists={_one_line(str(home)).replace('%', '%%')}",
        "StartLimitIntervalSec=0",
        "",
        "[Service]",
        f"ExecStart=:{command[0]} {' '.join(map(_quoted, command[1:]))}",
        f"SyslogIdentifier=harvester-{daemon}",
        f"Environment={_quoted(f'HARVESTER_HOME={home}')}",
        "Restart=always",
        "RestartSec=15",
    ]
    if daemon == "agent":
        lines += (
            "UnsetEnvironment=DISPLAY WAYLAND_DISPLAY",  # A login's display goes with the login.
            "KillMode=mixed",  # Only the agent is signalled, so that it can save its guests.
            f"TimeoutStopSec={round(agent.stop_within) + _STOP_MARGIN_S}",
            "OOMPolicy=continue",
            "Delegate=yes",
            *_small_share(for_everyone=bool(account)).splitlines(),
        )
    if account:
        if account != "root":  # Naming root would cost it CAP_SETUID.
            lines.append(f"User={account}")
        lines += (f"ReadWritePaths={_quoted(str(home))}", *_HARDENING.splitlines())
        lines += (
            _agents_permissions(account, agent) if daemon == "agent" else _COORDINATORS_HARDENING.splitlines()
        )
    return "\n".join((*lines, "", "[Install]", f"WantedBy={target(for_everyone=bool(account))}", ""))


def coordinators_folders(folders: Sequence[Path]) -> str:
    """Returns a drop-in that shows these folders to the coordinator, once they are mounted."""
    for folder in folders:
        if ":" in str(folder):
            raise HarvesterError(f"a service cannot be shown {folder}, because its name has a colon")
    lines = [
        "[Unit]",
        "Wants=network-online.target",
        "After=network-online.target remote-fs.target",
        "",
        "[Service]",
        *(f"BindPaths={_quoted(f'-{folder}')}" for folder in folders),
    ]
    return "\n".join((*lines, ""))


def target(*, for_everyone: bool) -> str:
    return "multi-user.target" if for_everyone else "default.target"


def enabling_link(unit: Path, *, for_everyone: bool) -> Path:
    return unit.parent / f"{target(for_everyone=for_everyone)}.wants" / unit.name


def updater(command: Sequence[str], *, for_everyone: bool) -> str:
    """Returns the updater's unit. It restarts after a crash of its own, and then goes back."""
    return f"""\
[Unit]
Description=Harvester's updater
StartLimitIntervalSec=0

[Service]
ExecStart=:{command[0]} {" ".join(map(_quoted, command[1:]))}
SyslogIdentifier=harvester-upgrade
Restart=on-failure
RestartSec=15
Nice=19
IOSchedulingClass=idle
{_small_share(for_everyone=for_everyone)}

[Install]
WantedBy={target(for_everyone=for_everyone)}
"""


def updater_trigger(request: Path, *, for_everyone: bool) -> str:
    return f"""\
[Unit]
Description=Starts Harvester's updater when the agent has a release for it

[Path]
PathExists={_one_line(str(request)).replace("%", "%%")}

[Install]
WantedBy={target(for_everyone=for_everyone)}
"""


def autostart(command: Path, word: str, comment: str) -> str:
    quoted = re.sub(r'["`$\\]', r"\\\g<0>", path := _one_line(str(command))).replace("%", "%%")
    lines = (
        "[Desktop Entry]",
        "Type=Application",
        f"Name=Harvester {word}",
        f"Comment={comment}",
        f"TryExec={path}",
        f'Exec="{quoted}" {word}',
        "NoDisplay=true",
    )
    return "".join(line.replace("\\", "\\\\") + "\n" for line in lines)


def polkit_rule(account: str) -> str:
    return f"""\
// Harvester's agent may hold off sleep for guests, and put a machine that the pool has woken back to sleep.
// It may not override another program's inhibitor.
polkit.addRule(function (action, subject) {{
    var allowed = [
        "org.freedesktop.login1.inhibit-block-sleep",
        "org.freedesktop.login1.suspend",
        "org.freedesktop.login1.suspend-multiple-sessions"
    ];
    if (allowed.indexOf(action.id) >= 0 && subject.user == "{account}") {{
        return polkit.Result.YES;
    }}
}});
"""


def _small_share(*, for_everyone: bool) -> str:
    """Returns the lines by which a service gives way. A weight counts only against a unit's siblings.

    So a user's service lies beside the slices of that user's programs and desktop, and not in one of them.
    """
    return f"Slice={SLICE}" if for_everyone else "Slice=-.slice\nCPUWeight=1\nIOWeight=1"


def _agents_permissions(account: str, agent: AgentSettings) -> list[str]:
    folders = [*(agent.share or ()), *([(agent.cache_folder, True)] if agent.cache_folder else [])]
    for path, _ in folders:
        if ":" in str(path):
            raise HarvesterError(f"a service cannot be shown {path}, because its name has a colon")
    capabilities = f"{_TO_CHANGE_ACCOUNT} {_TO_MAKE_NAMESPACES}" if account == "root" else ""
    return [
        _MAKE_GPU_DEVICES,
        "RuntimeDirectory=harvester",
        f"CapabilityBoundingSet={capabilities}",
        *(
            f"{'BindPaths' if writable else 'BindReadOnlyPaths'}={_quoted(f'-{path}')}"
            for path, writable in folders
        ),
    ]


def _quoted(word: str) -> str:
    return '"' + _one_line(word).replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise HarvesterError(f"{text!r} has a character that a service's description cannot hold")
    return text
