"""Reads DAGs from texts in memory, as if they were submitted from /lab."""

import errno
import os
from pathlib import Path

from harvester.batch_files.dagman.reader import read_dag
from harvester.batch_files.htcondor.submitter import Submitter

SAMPLE = r"""# Every kind of line.
JOB A a.sub DIR left
node B {
    executable = /bin/true
} NOOP
SUBMIT-DESCRIPTION shared @=end
    executable = /bin/echo
@end
JOB C shared
SPLICE S part DIR inner
SUBDAG EXTERNAL D later.dag
FINAL F f.sub
INCLUDE more
PARENT A CHILD B \
    S
PARENT B S CHILD C D
VARS ALL_NODES APPEND name="$(JOB)" quoted="a \"b\" \\"
SCRIPT DEFER 3 1 DEBUG out ALL PRE A pre.sh $JOB
RETRY C 2 UNLESS-EXIT 4
ABORT-DAG-ON C 9 RETURN 1
CATEGORY ALL_NODES small
MAXJOBS small 2
ENV SET A=1;B=2
"""
SAMPLE_PARTS = {"inner/part": "JOB X x.sub\nJOB Y y.sub DIR y\nPARENT X CHILD Y", "more": "PRIORITY A 3"}


class FilesInMemory:
    def __init__(self, texts):
        self._texts = {Path("/lab", name): text for name, text in texts.items()}

    def read(self, path, size):
        text = self._texts.get(Path(os.path.normpath(path)))
        if text is None:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        return (text if isinstance(text, bytes) else text.encode())[:size]


def read(text, **others):
    return read_dag("x.dag", Submitter(Path("/lab"), {}, FilesInMemory({"x.dag": text, **others})))
