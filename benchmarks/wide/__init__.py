"""Each feature through each interface, on shapes that a seed chooses, beside a peer."""
