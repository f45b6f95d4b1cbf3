"""Real coordinators, agents, X servers and networks for the tests and the benchmarks, all on loopback."""
