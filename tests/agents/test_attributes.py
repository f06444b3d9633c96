"""What an agent of one's own keeps in objects comes back from a checkpoint."""

import argparse
import collections
import dataclasses
import enum
import logging
import types

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.wrappers.utils import RunningMeanStd

import symrl
from tests.envs import OFF_POLICY, Counter

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
Pair = collections.namedtuple("Pair", "low high")
Phase = enum.Enum("Phase", "EARLY LATE")


@dataclasses.dataclass(frozen=True, slots=True)
class Terms:
    weight: float = 0.0


class Bonus:
    def __init__(self, gamma):
        self.gamma, self.seen, self.generator = gamma, 0, np.random.default_rng(0)


class Keeper(symrl.DDPG):
    terms = Terms()

    def build(self, builder):
        super().build(builder)
        self.visits = collections.Counter(gone=1)
        self.table = collections.defaultdict(lambda: collections.defaultdict(float))
        self.mixed = {"generator": np.random.default_rng(0), "weight": 0.0}
        self.flags, self.notes = argparse.Namespace(weight=0.0), types.SimpleNamespace()
        self.terms, self.pair, self.phase = Keeper.terms, Pair(0, 0), Phase.EARLY
        self.bonuses, self.moments = (Bonus(self.config.gamma),), RunningMeanStd()
        self.constant, self.logger = tf.zeros(2), logging.Logger("own")

    def summary(self):
        bonus, plain = self.bonuses[0], (self.flags, self.notes, self.terms, self.pair, self.phase)
        numbers = self.mixed["weight"], self.table[1]["up"], bonus.seen, float(self.moments.mean)
        return repr((self.visits, numbers, plain, self.constant, bonus.generator.random()))


def test_each_kind_of_holder(tmp_path):
    agent = Keeper(Counter, **OFF_POLICY)
    agent.visits.clear()
    agent.visits[3, 4] += 1
    agent.table[1]["up"] = agent.mixed["weight"] = agent.flags.weight = agent.notes.new = 2.0
    agent.terms, agent.pair, agent.phase = Terms(3.0), Pair(1, 2), Phase.LATE
    agent.bonuses[0].seen, agent.constant, agent.logger.level = 5, tf.ones(2), logging.ERROR
    agent.bonuses[0].generator.random()
    agent.moments.update(np.ones(9))
    agent.save(tmp_path)
    symrl.load(tmp_path).save(tmp_path)
    loaded = symrl.load(tmp_path, gamma=0.5)
    assert loaded.summary() == agent.summary()
    assert loaded.bonuses[0].gamma == 0.5  # what has not changed follows the new options
    assert loaded.logger.level == logging.NOTSET and Keeper.terms.weight == 0


def test_an_object_that_a_new_agent_lacks_is_named(tmp_path):
    agent = Keeper(Counter, **OFF_POLICY)
    agent.later = Terms(1.0)
    agent.save(tmp_path)
    with pytest.warns(UserWarning, match="not exact: the agent's later"):
        symrl.load(tmp_path)
