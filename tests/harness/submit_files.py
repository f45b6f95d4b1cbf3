"""Parts of submit files, each with the arguments that HTCondor gives its jobs."""

FILES = {
    "x.sh": "#!/bin/sh\n",
    "rows": "a, b c\r\n  d e,f g \nh,i\n",
    "inc": "included = yes\n",
    **dict.fromkeys(("d/a.txt", "d/b c.txt", "d/.hidden", "d/sub/z"), ""),
}
"""The cases find these files. Each follows `executable = x.sh`, and ends in `queue` unless it has one."""


def _jobs(*lines):
    return [line.split() for line in lines]


ARGUMENTS = [
    ("ARGUMENTS=a  b # c", _jobs("a b # c")),
    ("# \\\nargs = a \\\n  b\\\n# x \\\n  c", _jobs("a bc")),
    ("arguments = run $(cmd) $(shell)\ncmd = c\nshell = s\nqueue", _jobs("run c s")),
    ("output_directory = o\narguments = $(output_directory)", _jobs("o")),
    ("arguments = run $(args)\nqueue args in a", _jobs("run a")),
    ("arguments @=end\n a\n b\n@end", _jobs("a b")),
    ("arguments = a\\\"b 'c d'", [['a"b', "'c", "d'"]]),
    ("arguments = \"a \"\"b\"\" 'c '' d' '' x'y z'w\"", [["a", '"b"', "c ' d", "", "xy zw"]]),
    ("a = $(a:0) 1\na = $(A) 2\narguments = $(a) $(b)\nb = late", _jobs("0 1 2 late")),
    ("e =\nn = k\nk = v\narguments = $(e:x) $(u:$(n)) $($(n)) [$(u)]", _jobs("x k v []")),
    ("arguments = $ENV(A) $ENV(U) $ENV(U:d)", _jobs("1 UNDEFINED d")),
    ("k = v\narguments = $(DOLLAR)(k) $HOME ${k} $(a b) $FOO(k)", _jobs("$(k) $HOME ${k} $(a b) $FOO(k)")),
    ('+Foo = "a/b.c"\narguments = $Fnx(MY.Foo)', _jobs("b.c")),
    (
        "x = a/b/c.tar.gz\narguments = $Fp(x) $Fd(x) $Fdb(x) $Fn(x) $Fx(x) $Fxb(x) $Fpn(x) $Fdnx(x) $Fqa(x)",
        _jobs("a/b/ b/ b c.tar .gz gz a/b/c.tar b/c.tar.gz 'a/b/c.tar.gz'"),
    ),
    (
        "x = $(Process) + 7 / 2\n"
        "arguments = $INT(x) $INT(x,%03d) $REAL(x,%.2f) $INT(-7%2) $REAL(1/4.0)\nqueue 2",
        _jobs("3 003 3.00 -1 0.25", "4 004 4.00 -1 0.25"),
    ),
    (
        "l = a, b\ns = abcdef\n"
        "arguments = $CHOICE(Step,l) $CHOICE(1,x,y) $SUBSTR(s,1,-2) $SUBSTR(s,-2)\nqueue 2",
        _jobs("a y bcd ef", "b y bcd ef"),
    ),
    ("include : inc\ninclude ifexist : nothing\narguments = $(included)", _jobs("yes")),
    (
        "e =\nif defined e\nargs = a\nelif $(u)\nargs = b\nelif ! false\nargs = c\nelse\nargs = d\nendif",
        _jobs("c"),
    ),
    ("if version >= 8.1\nif no\nargs = a\nelse\nargs = b\nendif\nelse\nargs = c\nendif", _jobs("b")),
    ("n = 2\narguments = $(Cluster).$(ProcId)\nQueue $(n) * 2 - 1", _jobs("1.0", "1.1", "1.2")),
    (
        "arguments = $(Item) $(ItemIndex) $(Row) $(Step) $(Process)\nqueue 2 in [1::2] (a b,c d)",
        _jobs("b 1 1 0 0", "b 1 1 1 1", "d 3 3 0 2", "d 3 3 1 3"),
    ),
    ("arguments = $(a)\nqueue a in (\n 1 2,\n # c\n 3\n)", _jobs("1", "2", "3")),
    ("arguments = $(b)/$(a)\nqueue a, b from rows", _jobs("b c/a", "e,f g/d", "i/h")),
    ("queue arguments from [-2:] rows", _jobs("d e,f g", "h,i")),
    ("b = B\narguments = $(x)-$(y)\nqueue x y from (\n 1, $(b)\n # c\n 3 4\n)", _jobs("1-B", "3-4")),
    ("arguments = \"'$(f)'\"\nqueue f matching d/* d/a*", [["d/a.txt"], ["d/b c.txt"], ["d/sub/"]]),
    ("arguments = $Fn(f)\nqueue f matching files d/[as]*", _jobs("a")),
    ("arguments = $(f)\nqueue f matching dirs d/*", _jobs("d/sub/")),
    ("arguments = a$(Process)\nqueue 2\narguments = b$(Process)\nqueue", _jobs("a0", "a1", "b2")),
]
