"""Gossip averaging: who talks to whom, how models mix, and the two ways to run it."""
