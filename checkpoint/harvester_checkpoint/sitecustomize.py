"""Attaches the runtime to a job.

It is copied to the front of the job's path, so Python imports it at start. A container image may have any
Python, so this file has only statements that every version can read.
"""

import os
import sys

if __name__ == "sitecustomize":
    if sys.version_info >= (3, 10):  # noqa: UP036
        from harvester_checkpoint import start_up

        start_up.prepare_job(os.path.dirname(__file__))
    else:
        # The runtime does not work here, so the module that this one hides is imported in its place.
        sys.path.remove(os.path.dirname(__file__))
        _this_module = sys.modules.pop(__name__)
        try:
            __import__(__name__)
        except ImportError:
            sys.modules[__name__] = _this_module
