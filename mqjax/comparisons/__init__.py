"""Sweeps as users ask for them: perhaps with named arms, budgets, and tuning on other seeds."""
