import json
import logging
import sys
from pathlib import Path

from epi import Params, Town

HERE = Path(__file__).resolve().parent


def setup_logging():
    log = logging.getLogger("epi")
    log.setLevel(logging.DEBUG)
    console = logging.StreamHandler(sys.stdout)
    console.setLevel(logging.INFO)
    logfile = logging.FileHandler("epidemic.log", "w")
    logfile.setFormatter(logging.Formatter("%(name)s:%(levelname)s:%(message)s"))
    log.addHandler(console)
    log.addHandler(logfile)
    return log


def main():
    log = setup_logging()
    for name, overrides in json.loads((HERE / "scenarios.json").read_text()).items():
        for seed in range(4):
            curve = list(Town(Params(**overrides), seed).run())
            log.info(
                "%s seed %d: peak %d, %d days, %d person-days", name, seed, max(curve), len(curve), sum(curve)
            )


if __name__ == "__main__":
    main()
