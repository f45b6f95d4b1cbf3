import argparse
import atexit
import contextlib
import contextvars
import csv
import decimal
import io
import json
import mimetypes
import os
import re
import signal
import string
import sys
import threading
import time
import warnings
from time import perf_counter

parser = argparse.ArgumentParser()
parser.add_argument("--hidden", default=argparse.SUPPRESS)
string.digits = "patched"
json.JSONEncoder.item_separator = " | "
json.dumps.__kwdefaults__["sort_keys"] = True
mimetypes.add_type("text/odd", ".odd")
csv.register_dialect("bars", delimiter="|")
os.environ["SETTING"] = "set"
sys.setrecursionlimit(3456)
atexit.register(print, "goodbye")
signal.signal(signal.SIGINT, lambda *_: print("interrupted"))
warnings.showwarning = lambda message, *_: print(message)
variable = contextvars.ContextVar("variable", default=0)
token = variable.set(1)
local, lock = threading.local(), threading.RLock()
local.value = 5
found = re.search(r"(\d+)", "ab12")
clocks = (perf_counter, time.monotonic, time.process_time, time.time_ns)
before = [clock() for clock in clocks]
with decimal.localcontext(prec=5), lock:
    for i in range(6):
        with contextlib.redirect_stdout(io.StringIO()) as caught:
            print(i)
        warnings.warn("only once", stacklevel=1)
        signal.raise_signal(signal.SIGINT)
        now = [clock() for clock in clocks]
        print(all(map(lambda a, b: a <= b, before, now)), caught.getvalue(), decimal.Decimal(1) / 3)
        before = now
        print(string.digits, json.dumps({"b": 1, "a": 2}), mimetypes.guess_type("x.odd"), csv.list_dialects())
        print(os.environ["SETTING"], sys.getrecursionlimit(), variable.get(), local.value, found[1])
variable.reset(token)
print(decimal.Decimal(1) / 3, variable.get(), parser.parse_args(), os.path.basename(sys.argv[0]))
