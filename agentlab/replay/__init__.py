"""Stored results of effects, and the virtual clock that replays them."""
