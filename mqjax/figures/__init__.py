"""The finished figures that the commands save, put together from `plots`."""
