values = []
rejected = 0


def reset():
    global rejected
    del values[:]
    rejected = 0


def add(x):
    values.append(x)


def mean():
    return sum(values) / len(values)
