"""Holds the instructions of the shims, and the format of the table that they consult.

Each line of LISTING has an instruction and its bytes, so that no assembler is needed. A test checks them
against one. The table follows the code: a HEADER, then entries of the form ENTRY in the order of their keys.

| an entry for | its key | its values |
|---|---|---|
| a file | device, inode | old device and inode, change time at the resume, old change time |
| a device | device, 0 | old device |
| cpu time | CPU_TIME_KEY and whose, id | all in ns, user and system in us, user and system in ticks |

`statx` writes a device in another form, so files and devices have a second entry with STATX_KEY.
"""

import struct

CODE_BYTES = 1024
HEADER = struct.Struct("QQq")
"""This holds `entry_count`, `inode_offset` and `ticks_offset`. `entries` come after it."""
ENTRY = struct.Struct("8Q")
STATX_KEY = 1 << 62
CPU_TIME_KEY = 1 << 63

LISTING = """
# A trampoline calls this after a system call, with the routine for that call in r11. It changes only what
# the routine does, and rcx and r11, which every system call overwrites.
run:
    test rax, rax                       # 4885c0
    js return                           # 7817
    push rax                            # 50
    push rdx                            # 52
    push rsi                            # 56
    push rdi                            # 57
    push r8                             # 4150
    push r9                             # 4151
    push r10                            # 4152
    call r11                            # 41ffd3
    pop r10                             # 415a
    pop r9                              # 4159
    pop r8                              # 4158
    pop rdi                             # 5f
    pop rsi                             # 5e
    pop rdx                             # 5a
    pop rax                             # 58
return:
    ret                                 # c3
# These point r8, r9 and r10 at a file's device, inode and change time, and put the kind of key in rdi.
after_fstatat:
    mov rsi, rdx                        # 4889d6
after_stat:
    mov r8, rsi                         # 4989f0
    lea r9, [rsi + 8]                   # 4c8d4e08
    lea r10, [rsi + 104]                # 4c8d5668
    xor edi, edi                        # 31ff
    jmp translate_file                  # eb16
after_statx:
    lea r9, [r8 + 32]                   # 4d8d4820
    lea r10, [r8 + 96]                  # 4d8d5060
    add r8, 136                         # 4981c088000000
    xor edi, edi                        # 31ff
    bts rdi, 62                         # 480fbaef3e
translate_file:
    or rdi, [r8]                        # 490b38
    mov rsi, [r9]                       # 498b31
    call look_up                        # e80f010000
    jz unknown_file                     # 7431
    mov rcx, [rax + 16]                 # 488b4810
    mov [r8], rcx                       # 498908
    mov rcx, [rax + 24]                 # 488b4818
    mov [r9], rcx                       # 498909
# The old change time is given for as long as the file has not changed since the resume.
    mov rcx, [r10]                      # 498b0a
    cmp rcx, [rax + 32]                 # 483b4820
    jne return                          # 75b3
    mov rcx, [r10 + 8]                  # 498b4a08
    cmp rcx, [rax + 40]                 # 483b4828
    jne return                          # 75a9
    mov rcx, [rax + 48]                 # 488b4830
    mov [r10], rcx                      # 49890a
    mov rcx, [rax + 56]                 # 488b4838
    mov [r10 + 8], rcx                  # 49894a08
    ret                                 # c3
# Any other file gets a number that the process has never seen, on the device that it knows.
unknown_file:
    mov rcx, [rip + inode_offset]       # 488b0d7e030000
    add [r9], rcx                       # 490109
    xor esi, esi                        # 31f6
    call look_up                        # e8cb000000
    jz finished                         # 7407
    mov rcx, [rax + 16]                 # 488b4810
    mov [r8], rcx                       # 498908
finished:
    ret                                 # c3
# Clocks 2 and 3 are the caller's process and thread. A negative clock holds the id of either.
after_clock_gettime:
    mov r8, rsi                         # 4989f0
    xor esi, esi                        # 31f6
    test edi, edi                       # 85ff
    jns fixed_clock                     # 7910
    mov esi, edi                        # 89fe
    sar esi, 3                          # c1fe03
    not esi                             # f7d6
    shr edi, 2                          # c1ef02
    and edi, 1                          # 83e701
    add edi, 2                          # 83c702
fixed_clock:
    sub edi, 2                          # 83ef02
    call look_up_cpu_time               # e882000000
    jz finished                         # 74dc
    mov r9d, 1000000000                 # 41b900ca9a3b
    mov rax, [rax + 16]                 # 488b4010
# This adds rax units to the time at r8, where r9 units make a second.
add_time:
    add rax, [r8 + 8]                   # 49034008
    xor edx, edx                        # 31d2
    div r9                              # 49f7f1
    add [r8], rax                       # 490100
    mov [r8 + 8], rdx                   # 49895008
    ret                                 # c3
after_getrusage:
    mov r8, rsi                         # 4989f0
    xor esi, esi                        # 31f6
    call look_up_cpu_time               # e85b000000
    jz finished                         # 74b5
    mov r10, rax                        # 4989c2
    mov r9d, 1000000                    # 41b940420f00
    mov rax, [r10 + 24]                 # 498b4218
    call add_time                       # e8d1ffffff
    add r8, 16                          # 4983c010
    mov rax, [r10 + 32]                 # 498b4220
    jmp add_time                        # ebc7
# The call's result is on the stack, where `run` has put it.
after_times:
    mov rax, [rip + ticks_offset]       # 488b0505030000
    add [rsp + 56], rax                 # 4801442438
    mov r8, rdi                         # 4989f8
    test r8, r8                         # 4d85c0
    jz no_ticks                         # 7428
    xor edi, edi                        # 31ff
    call add_ticks                      # e809000000
    add r8, 16                          # 4983c010
    mov edi, -1                         # bfffffffff
add_ticks:
    xor esi, esi                        # 31f6
    call look_up_cpu_time               # e812000000
    jz no_ticks                         # 740f
    mov rcx, [rax + 40]                 # 488b4828
    add [r8], rcx                       # 490108
    mov rcx, [rax + 48]                 # 488b4830
    add [r8 + 8], rcx                   # 49014808
no_ticks:
    ret                                 # c3
# As for `getrusage`, edi says whose time is wanted. If esi is 0, the id is that of `getpid` or `gettid`.
look_up_cpu_time:
    test esi, esi                       # 85f6
    jnz has_id                          # 7513
    mov eax, 39                         # b827000000
    cmp edi, 1                          # 83ff01
    jne ask_id                          # 7505
    mov eax, 186                        # b8ba000000
ask_id:
    syscall                             # 0f05
    mov esi, eax                        # 89c6
has_id:
    mov edi, edi                        # 89ff
    bts rdi, 63                         # 480fbaef3f
# This binary search puts the entry with the key rdi, rsi in rax, or sets the zero flag if there is none.
look_up:
    lea rax, [rip + entries]            # 488d05b2020000
    mov rcx, [rip + entry_count]        # 488b0d93020000
halve:
    test rcx, rcx                       # 4885c9
    jz searched                         # 742c
    mov rdx, rcx                        # 4889ca
    shr rdx, 1                          # 48d1ea
    shl rdx, 6                          # 48c1e206
    add rdx, rax                        # 4801c2
    cmp rdi, [rdx]                      # 483b3a
    jne compared                        # 7506
    cmp rsi, [rdx + 8]                  # 483b7208
    je found                            # 740e
compared:
    jb lower_half                       # 7207
    lea rax, [rdx + 64]                 # 488d4240
    dec rcx                             # 48ffc9
lower_half:
    shr rcx, 1                          # 48d1e9
    jmp halve                           # ebd5
found:
    mov rax, rdx                        # 4889d0
    test rax, rax                       # 4885c0
searched:
    ret                                 # c3
"""


def _read_listing() -> tuple[bytes, dict[str, int]]:
    code = b""
    labels = {}
    for line in LISTING.splitlines():
        if line.startswith(" "):
            code += bytes.fromhex(line.rpartition("#")[2])
        elif line.endswith(":") and not line.startswith("#"):
            labels[line.removesuffix(":")] = len(code)
    return code.ljust(CODE_BYTES, b"\0"), labels


CODE, _LABELS = _read_listing()
JUMP_BYTES = 5


def jump(source: int, target: int) -> bytes:
    return b"\xe9" + struct.pack("i", target - source - JUMP_BYTES)


def far_jump(target: int) -> bytes:
    return b"\xff\x25\0\0\0\0" + struct.pack("Q", target)  # jmp [rip + 0]


def load_call_number(number: int) -> bytes:
    return b"\xb8" + struct.pack("I", number)  # mov eax, number


def run_routine(code_address: int, routine: str) -> bytes:
    """Returns the instructions that translate the result of the system call before them."""
    return b"".join(
        (
            b"\x48\x8d\x64\x24\x80",  # lea rsp, [rsp - 128], since the caller may use that much below rsp
            b"\x49\xbb" + struct.pack("Q", code_address + _LABELS[routine]),  # mov r11, routine
            b"\x48\xb9" + struct.pack("Q", code_address + _LABELS["run"]),  # mov rcx, run
            b"\xff\xd1",  # call rcx
            b"\x48\x8d\xa4\x24\x80\0\0\0",  # lea rsp, [rsp + 128]
        )
    )
