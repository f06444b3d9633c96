"""However a compiled step reads a Python value, it sees that value change."""

import argparse
import collections
import logging

import numpy as np
import pytest
import tensorflow as tf

import symrl


class Term:
    weight = calls = 0.0

    def __call__(self):
        return self.weight

    def doubled(self):
        return 2 * self.weight


def weight_of(term):
    return term.weight


class Owner:
    def __init__(self):
        self.weight, self.terms, self.named = 0.0, [Term()], {"first": Term()}
        self.flags, self.recent = argparse.Namespace(weight=0.0), collections.deque([0.0])
        self.table, self.chosen = np.zeros(20_000), set()

    def with_namesakes(self):
        self.log = logging.getLogger("owner")
        self.log.debug("traced with %s", self)
        return sum(term.weight for term in self.terms)

    def by_helper(self):
        return weight_of(self)

    def by_alias(self):
        flags = self.flags
        return flags.weight

    def in_a_loop(self):
        return sum(term.weight for term in self.terms)

    def by_index(self):
        return self.named["first"].weight

    def by_method(self):
        return self.terms[0].doubled() / 2

    def by_call(self):
        return self.terms[0]()

    def by_name(self):
        return getattr(self, "later", 0.0)

    def in_a_deque(self):
        return self.recent[-1]

    def in_a_table(self):
        return self.table[-5]

    def in_a_set(self):
        return float("one" in self.chosen)


def add_a_term(owner):
    owner.terms.append(Term())
    owner.terms[-1].weight = 1.0


@pytest.mark.parametrize(
    ("way", "change"),
    [
        ("by_helper", lambda x: setattr(x, "weight", 1.0)),
        ("by_alias", lambda x: setattr(x.flags, "weight", 1.0)),
        ("by_alias", lambda x: setattr(x, "flags", argparse.Namespace(weight=1.0))),
        ("in_a_loop", lambda x: setattr(x.terms[0], "weight", 1.0)),
        ("in_a_loop", add_a_term),
        ("by_index", lambda x: setattr(x.named["first"], "weight", 1.0)),
        ("by_method", lambda x: setattr(x.terms[0], "weight", 1.0)),
        ("by_call", lambda x: setattr(x.terms[0], "weight", 1.0)),
        ("by_name", lambda x: setattr(x, "later", 1.0)),
        ("in_a_deque", lambda x: x.recent.append(1.0)),
        ("in_a_table", lambda x: x.table.fill(1)),
        ("in_a_set", lambda x: x.chosen.add("one")),
    ],
)
def test_a_change_is_seen(way, change):
    read = getattr(owner := Owner(), way)
    step = symrl.compile(lambda ctx, x: x + float(read()))
    assert step(np.zeros(1)) == 0
    change(owner)
    assert step(np.zeros(1)) == 1


def test_what_it_does_not_read_may_keep_changing():
    owner, traces, large = Owner(), collections.Counter(), tf.zeros(20_000)
    note = traces.update

    @symrl.compile
    def step(ctx, x):
        note(["trace"])
        return x + owner.with_namesakes() + large[0]

    step(np.zeros(1))
    first = traces["trace"]
    for _ in range(30):
        owner.terms[0].calls += 1
        owner.weight += 1
        owner.log.info("stepped")
        assert step(np.zeros(1)) == 0
    assert traces["trace"] == first
