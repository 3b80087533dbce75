"""Estimates the throughput of served traffic on a Gaudi, by the model of a card's time."""
