"""Everything that touches a device: frame conversion, the ring, and transfer to the host."""
