"""Connections between ranks: a `Communicator` for each process group, and what it is made of."""
