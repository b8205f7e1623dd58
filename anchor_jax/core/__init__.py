"""The algorithm's words: geometry, mask, scoring, stripes. Nothing here runs a call."""
