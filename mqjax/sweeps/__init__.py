"""Many settings and seeds at once: settings → grid → plan → run → store."""
