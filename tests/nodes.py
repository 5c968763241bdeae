"""Nodes of a cluster as threads, each with a cache of its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from xsagpt.parallel.world import World


def on_nodes(count, action):
    """The results of action(world) on each node."""
    barrier, slots = threading.Barrier(count), [None] * count

    class Node(World):
        def gather(self, value):
            slots[self.rank] = value
            barrier.wait()
            values = list(slots)
            barrier.wait()
            return values

    def run(rank):
        try:
            return action(Node(torch.device("cpu"), torch.float32, rank, count))
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))
