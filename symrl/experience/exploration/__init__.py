"""How agents try other actions than their best."""
