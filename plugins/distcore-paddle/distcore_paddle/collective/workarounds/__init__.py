"""Collective training's uses of Paddle's private API. Each module says why it exists."""
