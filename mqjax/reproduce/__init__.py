"""The papers' experiments and our own studies, with their figures."""
