"""Hides from a resumed process the three things that no unprivileged program can make the kernel restore.

Those are the address of the vDSO's functions, the inode numbers of files, and the cpu time used so far. A
*shim* is a few instructions that stand between the process and the kernel, and translate. A job that has
never moved has none.

Installing them also tells the dynamic linker if this processor's registers take more room than the first's.
"""
