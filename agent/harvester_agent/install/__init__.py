"""Installing is a plan: a list of steps that can be printed or carried out. Each is safe to repeat."""
