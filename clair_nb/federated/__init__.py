"""Federated learning, where each client holds a site."""

from .client import Client
from .methods import FedAvg, Method
from .rounds import federate
from .server import Server, load_shared_model

__all__ = ["Client", "FedAvg", "Method", "Server", "federate", "load_shared_model"]
