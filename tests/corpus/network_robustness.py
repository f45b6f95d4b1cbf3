# robustness of a network to targeted node removal
import random
import networkx as nx

random.seed(2)
G0 = nx.powerlaw_cluster_graph(70, 2, 0.3, seed=10)

strategies = {
    "random": lambda g: random.choice(list(g)),
    "degree": lambda g: max(g.degree, key=lambda kv: kv[1])[0],
    "betweenness": lambda g: max(nx.betweenness_centrality(g).items(), key=lambda kv: kv[1])[0],
}

for name, choose in strategies.items():
    G = G0.copy()
    sizes = []
    while G.number_of_edges() and len(sizes) < 30:
        v = choose(G)
        G.remove_node(v)
        G0.nodes[v][name] = len(sizes)
        sizes.append(len(max(nx.connected_components(G), key=len)))
    print(name, "R = %.4f" % (sum(sizes) / len(G0) / len(sizes)), sizes[::3])

for i, members in enumerate(nx.community.louvain_communities(G0, seed=3)):
    sub = G0.subgraph(members)
    hit = [v for v, d in sub.nodes(data=True) if "degree" in d]
    print("community", i, len(sub), "nodes,", sub.size(), "edges, attacked", sorted(hit))
nx.write_gml(G0, "attacked.gml")
