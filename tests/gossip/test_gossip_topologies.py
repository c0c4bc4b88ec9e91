import pytest
from gossip_kit import NAMES

from fedctl import Topology
from support import vector_cases


@vector_cases("gala_topologies")
def test_tables_and_rotations_match_gala(case):
    graph, size = NAMES[case["topology"]], case["n"]
    assert [Topology(graph, size).table(rank) for rank in range(size)] == case["peer_table"]
    for rotation in case["rotations"]:
        topology, rank = Topology(graph, size, rotation["peers_per_itr"]), rotation["rank"]
        assert [topology.out_peers(rank, t) for t in range(len(rotation["out"]))] == rotation["out"]
        assert [topology.in_peers(rank, t) for t in range(len(rotation["in"]))] == rotation["in"]


@pytest.mark.parametrize("graph", NAMES.values())
def test_a_named_graph_is_connected_exactly_when_its_edges_are(graph):
    for size in range(2, 20, 2):
        for peers in range(1, Topology(graph, size).longest_table + 1):
            named = Topology(graph, size, peers)
            edges = Topology([(rank, peer) for rank in range(size) for peer in named.table(rank)], size, peers)
            for rotate in (False, True):
                assert named.gap(rotate) == edges.gap(rotate)
            assert all(sorted(named.in_peers(rank, 3)) == edges.in_peers(rank, 3) for rank in range(size))


@pytest.mark.parametrize("graph", NAMES.values())
def test_one_learner_has_no_peers(graph):
    assert Topology(graph, 1).out_peers(0, 5) == Topology(graph, 1).in_peers(0, 5) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("bipartite_linear", 5), "even number"),
        (("ring", 4, 2), "more than 1 peers"),
        (("rign", 4), "did you mean 'ring'"),
        (([(0, 2)], 2), "two different ranks"),
        (([(1, 1)], 2), "two different ranks"),
        (("ring", 0), "1 or more"),
    ],
)
def test_an_impossible_graph_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Topology(*arguments)
