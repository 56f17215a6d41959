"""A stand-in for Fabric and OneLake, on loopback."""
