"""NVFlare's filters: their arithmetic, and the reading of the chains that say where each applies."""
