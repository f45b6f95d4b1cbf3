"""User equilibrium on a street grid by the method of successive averages."""

import random
import sys
from collections import Counter

import click
import networkx as nx


def build(size, rng):
    g = nx.grid_2d_graph(size, size).to_directed()
    for _, _, d in g.edges(data=True):
        d.update(free=rng.uniform(1, 3), capacity=rng.choice([40, 80]), flow=0.0)
    return g


def travel_time(u, v, d):
    return d["free"] * (1 + 0.15 * (d["flow"] / d["capacity"]) ** 4)


@click.command()
@click.option("--size", default=6)
@click.option("--iterations", default=40)
@click.option("--verbose/--quiet", default=True)
@click.pass_context
def main(ctx, size, iterations, verbose):
    click.echo(sorted(ctx.params.items()))
    rng = random.Random(52)
    g = build(size, rng)
    trips = [(*rng.sample(list(g), 2), rng.randint(20, 60)) for _ in range(25)]
    with click.progressbar(range(1, iterations + 1), file=sys.stderr) as rounds:
        for k in rounds:
            load = Counter()
            for origin, dest, demand in trips:
                for edge in nx.utils.pairwise(nx.dijkstra_path(g, origin, dest, travel_time)):
                    load[edge] += demand
            for u, v, d in g.edges(data=True):
                d["flow"] += (load[u, v] - d["flow"]) / k
            if verbose and k % 5 == 0:
                total = sum(d["flow"] * travel_time(u, v, d) for u, v, d in g.edges(data=True))
                click.secho(f"{k:3d} total time {total:.3f}", fg="green")
    click.echo(f"busiest link: {max(g.edges(data='flow'), key=lambda e: e[2])}")


if __name__ == "__main__":
    main()
