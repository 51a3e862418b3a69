"""All that is particular to JAX's internals and to its compiler; see `backend`."""
