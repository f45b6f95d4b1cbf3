"""The engine that saves and resumes all of a job's processes, whatever their language.

It runs inside the sandbox as the job's init, and uses only the standard library, ptrace and /proc. It allows
what it understands: any state of another kind refuses the save, and leaves the job as it was.

`init.py` starts the job and waits. `saver.py` and `restorer.py` give the order of a save and of a resume, and
are imported only when one is wanted. Each module below them saves and restores one kind of state.
"""
