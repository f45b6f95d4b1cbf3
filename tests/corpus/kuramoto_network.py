import networkx as nx
import numpy as np
from tqdm.auto import tqdm

N = 60
rs = np.random.RandomState(75)
omega = rs.standard_normal(N)
graphs = {
    "ring": nx.watts_strogatz_graph(N, 6, 0.0, seed=1),
    "small world": nx.watts_strogatz_graph(N, 6, 0.2, seed=1),
    "scale free": nx.barabasi_albert_graph(N, 3, seed=1),
}
couplings = [0.1, 0.3, 0.6, 1.2]

with tqdm(total=len(graphs) * len(couplings)) as bar:
    for name, G in graphs.items():
        A = nx.to_scipy_sparse_array(G, dtype=float)
        order = []
        for K in couplings:
            theta = rs.uniform(0, 2 * np.pi, N)
            r = 0
            for t in range(500):
                z = np.exp(1j * theta)
                theta += 0.05 * (omega + K * (z.conj() * (A @ z)).imag)
                if t >= 300:
                    r += abs(z.mean()) / 200
            order.append(r)
            bar.set_postfix(K=K, r=r)
            bar.update()
        tqdm.write(f"{name:12s} C={nx.average_clustering(G):.3f} r={np.round(order, 5)}")
