"""Many settings and seeds at once: settings → grid → runs → a table, and a folder that keeps it."""
