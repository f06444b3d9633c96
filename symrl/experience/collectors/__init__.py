"""Step single or vector environments, and write what they return into slots."""
