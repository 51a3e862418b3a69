"""The tree of multi Q-learning. Start with `tree`, which is the paper's recursion."""
