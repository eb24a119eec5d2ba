"""A load generator for any OpenAI-compatible server.

server = Server.connect("http://127.0.0.1:8000")
run_round(server, WORKLOADS["new-image"], Load()).time_to_first_token_s
"""

from vlm.bench.client import BenchError, Server
from vlm.bench.inputs import Pictures
from vlm.bench.workloads import WORKLOADS, Load, Round, Workload, run_round

__all__ = ["WORKLOADS", "BenchError", "Load", "Pictures", "Round", "Server", "Workload", "run_round"]
