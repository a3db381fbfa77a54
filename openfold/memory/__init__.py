"""How much memory a run needs, and the execution policy that fits a budget."""
