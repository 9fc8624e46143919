"""Runs a covering sample of each test's matrix of parameters, unless `--all-combinations` is given.

With two axes, the sample has every value of each. With more, it has every pair of values. Each
test draws another sample, so together they meet most combinations.
"""

import collections
import itertools
import random


def sample(items):
    matrices = collections.defaultdict(list)
    for item in items:
        matrices[item.nodeid.partition("[")[0]].append(item)
    return {item for name, cases in matrices.items() for item in _covering(name, cases)}


def _covering(name, cases):
    covers = {case: _what_it_covers(case) for case in random.Random(name).sample(cases, len(cases))}
    missing = set().union(*covers.values())
    if not missing:
        yield from cases
    while missing:
        best = max(covers, key=lambda case: len(covers[case] & missing))
        missing -= covers[best]
        yield best


def _what_it_covers(case):
    """Nothing, for a test with fewer than two axes."""
    params = getattr(getattr(case, "callspec", None), "params", {})
    marks = [mark.args[0] for mark in case.iter_markers("parametrize")]
    axes = [(names,) if isinstance(names, str) else tuple(names) for names in marks]
    axes += [(name,) for name in params.keys() - set(itertools.chain(*axes))]  # Of fixtures.
    values = sorted((axis, tuple(id(params[name]) for name in axis)) for axis in axes)
    return set(itertools.combinations(values, min(len(axes) - 1, 2))) if len(axes) > 1 else set()
