"""From flat settings to an experiment: `settings`, then `resolve`, then `build`."""
