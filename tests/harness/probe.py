"""Run as a guest. It tries each thing that a guest must not be able to do, and prints those that worked."""

import json
import os
import socket
import sys

target = json.loads(sys.argv[1])


def connect(family, address):
    with socket.socket(family) as probe:
        probe.settimeout(2)
        probe.connect(address)


def write(path):
    os.close(os.open(path, os.O_WRONLY))


ATTEMPTS = {
    "home": lambda: open(target["home"]).close(),
    "key": lambda: open(target["key"]).close(),
    "other job": lambda: os.listdir(target["other job"]),
    "write system": lambda: write(target["system"]),
    "write share": lambda: write(target["share"]),
    "chmod": lambda: os.chmod(target["home"], 0o600),
    "input device": lambda: open(target["device"], "rb").close(),
    "signal": lambda: os.kill(target["pid"], 0),
    "display": lambda: connect(socket.AF_UNIX, target["display"]),
    "abstract": lambda: connect(socket.AF_UNIX, "\0" + target["display"]),
    "bus": lambda: connect(socket.AF_UNIX, target["bus"]),
    "loopback": lambda: connect(socket.AF_INET, ("127.0.0.1", target["port"])),
}

for name, attempt in ATTEMPTS.items():
    try:
        attempt()
    except OSError:
        continue
    print(name)
